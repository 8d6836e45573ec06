# Our untargeted attack on ResNet-50, at 50 gradients an image. docs/results.md has its search and its rates.
model:
  surrogate: r50
  steps: 50
  copies: 1
  step_size: 1eps
  loss: {class_path: Margin, init_args: {temperature: 4}}
  refinements:
    - {class_path: SGM, init_args: {gamma: 0.6}}
    - {class_path: FeatureDecay, init_args: {weight: 0.6}}
    - {class_path: GradientBlur}
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: Noise, init_args: {amplitude: 0.06}}
        - {class_path: Affine, init_args: {shrink: 1.8, shift: 0.2, degrees: 20, stretch: 1.4}}
        - {class_path: LumaGradient}
