# The first search behind targeted_candidate.yaml, for `optimize`.
model:
  surrogate: r50
  target: random
  steps: 50
  copies: 1
  step_size: 0.5eps
  loss: {class_path: Margin, init_args: {temperature: 4}}
  refinements:
    - {class_path: SGM, init_args: {gamma: 0.6}}
    - {class_path: FeatureDecay, init_args: {weight: 0.6}}
    - {class_path: GradientBlur}
    - {class_path: CFM}
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: S4ST}
        - {class_path: Affine, init_args: {shrink: 1.8, shift: 0.2, degrees: 20, stretch: 1.4}}
        - {class_path: LumaGradient}
data: {source: nips17, limit: 28}
zoo: {test: none}
holdout: 0
max_gradients: 8400
tune: []
space:
  step_size: [0.25eps, 0.75eps]
  decay: [0.7, 1]
  SGM.gamma: [0.6, 0.9]
  FeatureDecay.weight: [0.6, 0.85]
  CFM.probability: [0, 0.06]
  S4ST.probability: [0, 0.9]
  Affine.shrink: [1.2, 1.8]
  LumaGradient.chroma: [0.5, 1]
