seed_everything: 0
model:
  surrogate:
    model: tiny:Net
    size: 16
    mean: 0.5
    std: 0.25
    args:
      seed: 0
      classes: 6
    name: public
  transform:
    class_path: Noise
    init_args:
      amplitude: 0.1
  epsilon: '1.5'
  steps: 3
  copies: 2
  step_size: null
  decay: 1.0
  loss: cross_entropy
  update_rule:
    class_path: Momentum
    init_args: {}
  refinements: []
  norm: l2
  ensemble: mean
  target: null
  precision: float32
  compile: auto
data:
  source: /tmp/adbde25/data
  limit: 4
  skip: 0
  batch_size: null
  size:
  - 16
  - 20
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
