seed_everything: 0
model:
  surrogate:
    model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 0
    name: net0
  transform:
    class_path: Noise
    init_args:
      amplitude: 0.1
  epsilon: 16/255
  steps: 3
  copies: 2
  step_size: null
  decay: 1.0
  loss: cross_entropy
  update_rule:
    class_path: Momentum
    init_args: {}
  refinements: []
  norm: linf
  ensemble: mean
  target: null
  precision: float32
  compile: auto
data:
  source: /tmp/adbde25/data
  limit: null
  skip: 0
  batch_size: 2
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
  extra: []
  defence: null
