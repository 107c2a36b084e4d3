"""Tells the models that continuous batching can serve from those that it would get wrong.

A step is one row that holds the new tokens of all requests. Only the keywords say where each request starts and where
its past is, so whatever looks at other tokens has to go through them.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any, NoReturn

from rapt.transformers._keywords import refuse
from rapt.transformers._paged import cached_layers


def screen_model(model: Any) -> None:
    name = type(model).__name__
    if getattr(model, "_is_stateful", False):
        refuse(f"continuous batching of {name}, which has a recurrent state: use generate")
    if all("position_ids" not in inspect.signature(each.forward).parameters for each in (model, model.get_decoder())):
        refuse(f"continuous batching of {name}, which takes no position_ids: use generate")


@dataclass
class Step:
    """Travels among the keywords as `rapt_step`. The cache has one place for each layer, which must attend once."""

    model_name: str
    attended: list[int] = field(default_factory=list)

    def enter(self, layer: int) -> None:
        if layer in self.attended:
            self.refuse(layer, "calls attention twice")
        self.attended.append(layer)

    def finish(self, cache: Any) -> None:
        idle = getattr(cache.config, "cross_attention_layers", None) or ()  # a step has no image to attend to
        for layer in cached_layers(cache):
            if layer not in self.attended and layer not in idle:
                self.refuse(layer, "does not pass the batch's keywords to transformers' attention interface")

    def refuse(self, layer: int, cause: str) -> NoReturn:
        refuse(f"continuous batching of {self.model_name}, whose layer {layer} {cause}: use generate")
