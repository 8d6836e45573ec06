# Images, surrogate and zoos at 128 pixels, which takes a third of the time. Put it after an attack's config.
model:
  surrogate: {model: resnet50.a1_in1k, size: 128}
data: {source: nips17, size: 128}
zoo:
  validation:
    - {model: efficientnet_b0.ra_in1k, size: 128}
    - {model: vit_small_patch16_224.augreg_in21k_ft_in1k, size: 128, args: {img_size: 128}}
  test: {model: compact_test, size: 128}
