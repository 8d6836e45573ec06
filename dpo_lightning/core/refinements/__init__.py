"""Surrogate refinements: changes to the surrogate's forward or backward pass that make its gradient transfer better."""

from dpo_lightning.core.refinements.base import Refinement
from dpo_lightning.core.refinements.boundaries import FeatureDecay, GradientBlur
from dpo_lightning.core.refinements.cfm import CFM
from dpo_lightning.core.refinements.resnet import BPA, Ghost, LinBP
from dpo_lightning.core.refinements.sgm import SGM
from dpo_lightning.core.refinements.vit import FPR, PNA, TGR

__all__ = ["BPA", "CFM", "FPR", "PNA", "SGM", "TGR", "FeatureDecay", "Ghost", "GradientBlur", "LinBP", "Refinement"]
