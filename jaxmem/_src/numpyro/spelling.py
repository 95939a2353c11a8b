"""How a modeller types each cure."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class AlgorithmSpelling:
    """How the cures are typed for NumPyro.

    Attributes:
      subject: what to wrap, such as "NUTS(model)".
      flag: the line that turns on NumPyro's own forward mode, if that would reach each gradient.
    """

    subject: str
    flag: str | None

    def shrink(self, budget: str | None, remedies: tuple[str, ...] | None) -> str:
        chosen = ", ".join(f'"{name}"' for name in remedies or ())
        words = self.subject, budget and f'"{budget}"', chosen and f"remedies=[{chosen}]"
        return f"jaxmem.numpyro.shrink({', '.join(filter(None, words))})"

    def forward_mode(self, chunk: int, parameters: int) -> str | None:
        return self.flag if chunk == parameters else None
