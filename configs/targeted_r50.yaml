# The mix of mix.yaml, aimed at a random class for each image, at 200 gradients. See docs/results.md.
model:
  surrogate: r50
  target: random
  steps: 200
  copies: 1
  step_size: 0.5eps
  loss: logit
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
        - {class_path: TIM, init_args: {kernel: 5}}
