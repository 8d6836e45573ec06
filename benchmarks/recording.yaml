# The sweep behind the README's figure and the replayed searches. It runs at 128 pixels to suit two CPU cores.
model:
  surrogate: {model: resnet18.a1_in1k, size: 128}
  copies: 1
data: {source: nips17, limit: 200, size: 128}
zoo:
  validation:
    - {model: efficientnet_b0.ra_in1k, size: 128}
    - {model: resnet50.a1_in1k, size: 128}
  test: none
transforms: [Noise, Resize, BlockShuffle]
space: {scale: "0.04..1:0.04"}
steps: [2, 8]
kl_images: 12
