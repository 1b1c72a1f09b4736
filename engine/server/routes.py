"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from engine.installation import build_record
from engine.server.admission import authorise
from engine.server.api.bodies import Posted
from engine.server.api.chat import ChatBody
from engine.server.api.completions import CompletionBody
from engine.server.api.errors import ApiError
from engine.server.api.messages import CountBody, MessagesBody
from engine.server.api.replies import Json
from engine.server.api.responses import ResponsesBody
from engine.server.api.utilities import DetokenizeBody, LoadAdapterBody, TokenizeBody, UnloadAdapterBody
from engine.server.config import DEV_VARIABLES, UPDATING_VARIABLES
from engine.server.exchange import Exchange
from engine.server.service import Service

OPENAI: dict[str, type[Posted]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
}
_POSTED: dict[str, type[Posted]] = {
    **OPENAI,
    **{f"/openai{path}": kind for path, kind in OPENAI.items()},
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
    "/v1/load_lora_adapter": LoadAdapterBody,
    "/v1/unload_lora_adapter": UnloadAdapterBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_SCHEMAS = "#/components/schemas/{model}"


def create_app(service: Service) -> FastAPI:
    config, version = service.config, build_record.read().raw["version"]
    # The documentation pages would load their scripts from a third party.
    app = FastAPI(title="Pinion", version=version, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.root_path = config.root_path

    def exchanges(routes: ASGIApp) -> ASGIApp:
        return lambda scope, receive, send: Exchange(service, scope, receive, send).run(routes)

    app.add_middleware(exchanges)
    if config.allowed_origins:
        # Outside the exchange, so that a page can read errors too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods or ["*"],
            allow_headers=config.allowed_headers or ["*"],
            allow_credentials=config.allow_credentials,
            expose_headers=["x-request-id", "retry-after"],
        )
    app.exception_handler(HTTPException)(_no_such_route)
    for path, kind in _POSTED.items():
        content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=kind.__name__)}}}
        takes = {"requestBody": {"required": True, "content": content}}
        app.post(path, name=kind.__name__.removesuffix("Body"), openapi_extra=takes)(_posting(service, kind))
    _add_bodiless(app, service)
    _, schemas = models_json_schema([(kind, "validation") for kind in _POSTED.values()], ref_template=_SCHEMAS)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


class _Answered(Response):
    async def __call__(self, *_: Any) -> None:
        """FastAPI sends a response by calling it, and the exchange has left nothing to send."""


def _posting(service: Service, kind: type[Posted]) -> Callable[[Request], Awaitable[Response]]:
    async def post(request: Request) -> Response:
        key = authorise(request.headers, service.config.api_keys)
        threads = service.adapter_updates if kind in (LoadAdapterBody, UnloadAdapterBody) else None
        if threads and not service.config.updates_adapters:
            cure = f"Start it with {UPDATING_VARIABLES[0]}=1, or name them in --lora-modules."
            raise ApiError(404, f"This server does not load or unload adapters while it runs. {cure}")
        await request.scope["pinion.exchange"].post(kind, key, threads)
        return _Answered()

    return post


def _add_bodiless(app: FastAPI, service: Service) -> None:
    async def check_key(request: Request) -> None:
        authorise(request.headers, service.config.api_keys)

    guarded = partial(app.get, dependencies=[Depends(check_key)])

    @guarded("/v1/models")
    @guarded("/openai/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": service.models.cards()}

    @guarded("/v1/models/{model:path}")
    @guarded("/openai/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Json:
        return service.models.card(model)

    @app.post("/reset_prefix_cache", dependencies=[Depends(check_key)])
    async def reset_prefix_cache() -> Response:
        if not service.config.resets_cache:
            raise ApiError(404, f"This server lets no client empty its cache. Start it with {DEV_VARIABLES[0]}=1.")
        service.engine.forgets_prefixes = True
        return Response()

    @app.get("/version")
    async def show_version() -> Json:
        return {"version": app.version}

    @app.get("/v2/health/live")
    async def live() -> Json:
        if service.failed:
            service.admission.require_open()
        return {"live": True}

    @app.get("/health")
    @app.get("/v2/health/ready")
    async def ready() -> Json:
        service.admission.require_open()
        return {"ready": True}

    @app.get("/v2/models/{model:path}/ready")
    async def model_ready(model: str) -> Json:
        service.models.require(model)
        return {"name": model, **await ready()}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_LATEST)


async def _no_such_route(request: Request, cause: HTTPException) -> Response:
    message = f"{cause.detail}: {request.method} {request.scope['path'][:200]!r}. GET /openapi.json lists the routes."
    error = ApiError(cause.status_code, message)
    error.headers = dict(cause.headers or {})
    raise error
