# The logit loss, targeted: Zhao et al. 2021, arXiv:2012.11207.
# DIM applies with the probability 0.7, where TransferAttack applies it in every step.
model:
  target: random
  steps: 300
  step_size: 2/255
  loss: logit
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: DIM, init_args: {probability: 0.7}}
        - {class_path: TIM, init_args: {kernel: 5}}
