# Clean Feature Mixup, targeted: Byun et al. 2023, arXiv:2305.14846.
# As in TransferAttack, DIM resizes by nearest neighbor.
model:
  refinements: [CFM]
  target: random
  steps: 300
  step_size: 2/255
  loss: logit
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: DIM, init_args: {rate: 1.137, probability: 1.0, interpolation: nearest}}
        - {class_path: TIM, init_args: {kernel: 5}}
