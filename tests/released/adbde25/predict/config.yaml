seed_everything: 0
model:
  surrogate:
  - model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 0
    name: net0
  - model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 4
    name: net4
  transform:
    class_path: BSR
    init_args:
      blocks: 2
      degrees: 20.0
      geometry: strips
  epsilon: 12/255
  steps: 4
  copies: 2
  step_size: 0.5eps
  decay: 1.0
  loss:
    class_path: Margin
    init_args:
      temperature: 4.0
  update_rule:
    class_path: VarianceTuning
    init_args:
      radius: 1.5
      samples: 20
  refinements: []
  norm: linf
  ensemble: alternate
  target: null
  precision: float32
  compile: auto
data:
  source: /tmp/adbde25/data
  limit: 5
  skip: 0
  batch_size: null
  size: 16
  labels: check
  bit_depth: null
  classes: null
zoo:
  validation:
  - model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 1
    name: net1
  test:
  - model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 2
    name: net2
  - model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 3
    name: net3
  extra:
  - model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 0
    name: net0
  - model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 2
    name: alias
  - model: tiny:Net
    checkpoint: /tmp/adbde25/net6.pt
    size: 16
    mean: 0.5
    std: 0.25
    name: trained
    ema: true
  - model: victims:create_predictor
    classes: 4
    size: 16
    mean: 0.0
    std: 1.0
    args:
      seed: 5
    name: service
  defence:
  - jpeg:75+bits:4
