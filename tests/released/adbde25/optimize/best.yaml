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
          amplitude: 0.3
      - class_path: OneOf
        init_args:
          members:
          - class_path: BSR
            init_args:
              blocks: 1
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
  decay: 0.5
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
  tuned_on: '{"models":[{"classes":4,"weights":"f9a6d0b031201ac2","size":16,"mean":[0.5,0.5,0.5],"std":[0.25,0.25,0.25],"response":"4.21/0.48","behavior":[5.97626,3.86323,-6.48861,-2.08761,-0.0720038,7.68874,4.37869,0.49903,4.03082,-3.66556,-4.43892,3.46398,5.00665,1.29698,5.04958,0.7682],"used_weights":"f2fa9c07d63e9e02"}],"images":"075y26ZiFftMpBhrKJF2fqdXKiGP_Gyck7-kseqBrwTdQH3Yu0L2qHHEvbagakh6"}'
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
