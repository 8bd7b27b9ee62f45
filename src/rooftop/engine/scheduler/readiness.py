"""Whether requests may run on what an executor holds now."""

from dataclasses import dataclass, field


@dataclass
class Readiness:
    """Only commands change it, and they have the executor to themselves."""

    version: int = 0  # counts the updates that have succeeded
    is_asleep: bool = False
    lacking: frozenset[str] = field(default_factory=frozenset)  # tensors that an update must give
    cause: str = ""  # of that lack

    def refusal(self) -> RuntimeError | None:
        if self.is_asleep:
            return RuntimeError("the engine is asleep; call wake() first")
        if self.lacking:
            return RuntimeError(
                f"{self.cause}, so nothing runs until update_weights has given "
                f"{len(self.lacking)} more of the model's tensors, such as {min(self.lacking)}"
            )
        return None
