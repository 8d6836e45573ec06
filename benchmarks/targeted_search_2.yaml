# The second search behind targeted_candidate.yaml, for `optimize`.
model:
  surrogate: r50
  target: random
  steps: 50
  copies: 1
  step_size: 0.25eps
  loss: {class_path: Margin, init_args: {temperature: 4}}
  refinements:
    - {class_path: SGM, init_args: {gamma: 0.6}}
    - {class_path: FeatureDecay, init_args: {weight: 0.8}}
    - {class_path: GradientBlur}
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: Noise, init_args: {amplitude: 0.06}}
        - {class_path: Affine, init_args: {shrink: 1.8, shift: 0.2, degrees: 20, stretch: 1.4}}
        - {class_path: LumaGradient}
data: {source: nips17, skip: 28, limit: 15}
zoo: {test: none}
holdout: 0
max_gradients: 4500
tune: []
space:
  Margin.temperature: [1, 4]
  Noise.amplitude: [0, 0.06]
  Affine.enlarge: [1.2, 2]
  GradientBlur.strength: [0.5, 1]
