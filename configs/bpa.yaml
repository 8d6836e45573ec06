# Backward Propagation Attack: Wang et al. 2023, arXiv:2306.12685.
# These are the weights that TransferAttack loads for it. On resnet50.a1_in1k it is much weaker.
model:
  surrogate: torchvision:resnet50/IMAGENET1K_V1
  transform: null
  refinements: [BPA]
