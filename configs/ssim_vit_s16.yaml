# SSIM on ViT-S/16, at the paper's tuned values for 10 steps. Add --print_config to see them.
preset: paper/vit_s16/U10
model:
  surrogate: vit_s16
  transform: SSIM
  steps: 10
