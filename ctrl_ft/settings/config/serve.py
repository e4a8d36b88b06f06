"""The options of `serve`."""

from dataclasses import dataclass

from ctrl_ft.settings.config.loading import Loading
from ctrl_ft.settings.options import option


@dataclass(frozen=True, kw_only=True)
class Serve(Loading):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on.", low=0, high=65535)
    api_key: str | None = option(None, "Require this bearer token. Default: CTRL_FT_API_KEY, if it is set.")
    served_model_name: str | None = option(None, "The name that clients ask for. Default: the last part of --model.")
    allow_origin: tuple[str, ...] = option(
        (), "Let the pages of this origin, such as https://example.org, call the server. * is any. Repeatable."
    )
