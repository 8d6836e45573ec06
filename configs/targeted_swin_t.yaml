# Our strongest targeted attack, at 200 gradients: the transforms of mix.yaml, with the refinements that suit Swin-T.
# docs/results.md has its rates.
model:
  surrogate: swin_t
  target: random
  steps: 200
  copies: 1
  step_size: 0.5eps
  loss: {class_path: Margin, init_args: {temperature: 4}}
  refinements:
    - {class_path: SGM, init_args: {gamma: 0.8}}
    - {class_path: FeatureDecay, init_args: {weight: 0.8}}
  transform:
    class_path: Chain
    init_args:
      members:
        - class_path: OneOf
          init_args:
            members:
              - class_path: Chain
                init_args:
                  members:
                    - {class_path: Noise, init_args: {amplitude: 0.06}}
                    - {class_path: Zoom, init_args: {scale: 0.8}}
                    - {class_path: DIM, init_args: {rate: 1.5, probability: 1.0}}
                    - {class_path: Translation, init_args: {pixels: 220}}
              - class_path: Chain
                init_args:
                  members:
                    - {class_path: SSIM}
                    - {class_path: DIM, init_args: {rate: 1.5, probability: 1.0}}
              - {class_path: OPS, init_args: {beta: 1.0, length: 2}}
              - {class_path: BSR}
              - {class_path: SIA}
        - {class_path: LumaGradient}
        - {class_path: TIM, init_args: {kernel: 5}}
