"""The fp32 copies that amp puts in a state_dict, in place of a model's 16-bit tensors."""

from torch.utils.weak import WeakTensorKeyDictionary

originals = WeakTensorKeyDictionary()
"""By their copies, so that a broadcast into the state_dict can reach the model."""
