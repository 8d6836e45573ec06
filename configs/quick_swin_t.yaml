# Our strongest untargeted attack at 20 gradients an image, on Swin-T. docs/results.md has its rates.
model:
  surrogate: swin_t
  steps: 20
  copies: 1
  step_size: 1eps
  loss: {class_path: Margin, init_args: {temperature: 4}}
  refinements:
    - {class_path: SGM, init_args: {gamma: 0.8}}
    - {class_path: FeatureDecay, init_args: {weight: 0.6}}
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: Affine, init_args: {shrink: 1.3, stretch: 1.1}}
        - {class_path: LumaGradient}
        - {class_path: TIM, init_args: {kernel: 5}}
