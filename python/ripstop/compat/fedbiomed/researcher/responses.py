"""Version 3.4's replies of a round."""

from typing import Any


class Responses(list[dict[str, Any]]):
    def data(self) -> list[dict[str, Any]]:
        return list(self)

    def dataframe(self) -> Any:
        import pandas

        return pandas.DataFrame(self.data())
