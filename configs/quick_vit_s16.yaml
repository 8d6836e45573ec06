# Our untargeted attack on ViT-S/16, at 20 gradients an image. docs/results.md has its search and its rates.
model:
  surrogate: vit_s16
  steps: 20
  copies: 1
  step_size: 1eps
  loss: {class_path: Margin, init_args: {temperature: 3}}
  refinements:
    - {class_path: SGM, init_args: {gamma: 0.8}}
    - {class_path: FeatureDecay, init_args: {weight: 0.6}}
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: Affine, init_args: {shrink: 1.2}}
        - {class_path: LumaGradient}
        - {class_path: TIM, init_args: {kernel: 5}}
