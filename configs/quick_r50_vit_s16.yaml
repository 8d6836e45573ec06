# Our untargeted attack on ResNet-50 and ViT-S/16 in turn, at 20 gradients an image. docs/results.md has its rates.
model:
  surrogate: [r50, vit_s16]
  ensemble: alternate
  steps: 20
  copies: 1
  step_size: 1eps
  loss: {class_path: Margin, init_args: {temperature: 4}}
  refinements:
    - {class_path: SGM, init_args: {gamma: 0.6, members: [0]}}
    - {class_path: SGM, init_args: {gamma: 0.8, members: [1]}}
    - {class_path: FeatureDecay, init_args: {weight: 0.6}}
    - {class_path: GradientBlur, init_args: {members: [0]}}
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: Affine, init_args: {shrink: 1.5, stretch: 1.2}}
        - {class_path: LumaGradient}
        - {class_path: TIM, init_args: {kernel: 5}}
