"""What Rapt refuses of the keywords that models pass to their attention function."""

from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor

# Models forward whatever they were called with. These have no bearing on attention, or are read elsewhere.
_ACCEPTED = frozenset(
    [
        *("cache", "cu_seq_lens_k", "cu_seq_lens_q", "read_index", "write_index", "rapt_step", "rapt_update"),
        *("max_length_k", "max_length_q", "max_seqlen_k", "max_seqlen_q", "deterministic"),
        *("cache_position", "position_ids", "seq_idx", "token_type_ids", "mm_token_type_ids", "use_cache"),
        *("labels", "shift_labels", "num_items_in_batch", "logits_indices", "logits_processor_args", "logits_to_keep"),
        *("output_hidden_states", "output_router_logits", "return_dict", "interpolate_pos_encoding"),
    ]
)


def refuse(what: str) -> NoReturn:
    raise ValueError(f'attn_implementation="rapt" does not support {what}')


def screen(keywords: Mapping[str, object], dropout: float, **operands: Tensor | None) -> None:
    """Refuses any keyword not known to be harmless, since a model may have added it to change the result."""
    for name, value in keywords.items():
        if value is not None and value is not False and name not in _ACCEPTED:
            refuse(f'{name}: use attn_implementation="eager" for it')
    if dropout:
        refuse(f"dropout, which is {dropout}: call model.eval()")
    if torch.is_grad_enabled():
        for name, operand in operands.items():
            if operand is not None and operand.requires_grad:
                refuse(f"gradients, and {name} requires one: call the model under torch.no_grad()")
