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
    class_path: Chain
    init_args:
      members:
      - class_path: Noise
        init_args:
          amplitude: 0.1
      - class_path: OneOf
        init_args:
          members:
          - class_path: BSR
            init_args:
              blocks: 2
              degrees: 20.0
              geometry: strips
          - class_path: Noise
            init_args:
              amplitude: 0.1
          share: null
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
  extra: []
  defence: null
search: joint
tune:
- 1_0_blocks
- 0_amplitude
- decay
space:
  1_0_blocks:
  - 1
  - 2
  - 3
  0_amplitude:
  - 0.05
  - 0.1
  - 0.3
max_gradients: null
closing_steps: 0
holdout: 0.5
