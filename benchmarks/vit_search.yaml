# The search behind configs/quick_vit_s16.yaml, for `optimize`.
model:
  surrogate: vit_s16
  steps: 12
  copies: 1
  step_size: 1eps
  loss: {class_path: Margin, init_args: {temperature: 3}}
  refinements:
    - {class_path: SGM, init_args: {gamma: 0.8}}
    - {class_path: FeatureDecay, init_args: {weight: 0.5}}
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: Affine, init_args: {shrink: 1.4, stretch: 1.4}}
        - {class_path: LumaGradient}
        - {class_path: TIM, init_args: {kernel: 5}}
data: {source: nips17, skip: 24, limit: 24}
zoo: {validation: [efficientnet_b0.ra_in1k, r50], test: none}
holdout: 0
max_gradients: 2304
tune: []
space:
  SGM.gamma: [0.6, 0.8, 1]
  FeatureDecay.weight: [0.3, 0.6, 1]
  Affine.shrink: [1.2, 1.8]
  Affine.stretch: [1, 1.4]
  LumaGradient.chroma: [0.5, 1]
  TIM.kernel: [1, 5, 9]
