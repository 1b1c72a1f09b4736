"""The routes."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from engine.installation.version import installed_version
from engine.server.api.bodies import DetokenizeBody
from engine.server.api.chat import ChatBody, TokenizeBody
from engine.server.api.completions import CompletionBody
from engine.server.api.errors import ApiError
from engine.server.api.messages import CountBody, MessagesBody
from engine.server.api.models import LoadAdapterBody, Models, UnloadAdapterBody
from engine.server.api.responses import ResponsesBody
from engine.server.config import UPDATING_VARIABLES
from engine.server.exchange import Exchange, Reader
from engine.server.gateway import Gateway, record_of
from engine.server.keys import authorise
from engine.server.service import Service

_SCHEMAS = "#/components/schemas/{model}"


def create_app(service: Service) -> FastAPI:
    # The documentation pages would load their scripts from a third party.
    version = installed_version() or "unknown"
    app = FastAPI(
        title="Pinion",
        version=version,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        root_path=service.config.root_path,
    )
    app.add_middleware(Gateway, metrics=service.metrics)
    if (config := service.config).allowed_origins:
        # Outside the gateway, so that a page can read errors too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods or ["*"],
            allow_headers=config.allowed_headers or ["*"],
            allow_credentials=config.allow_credentials,
            expose_headers=["x-request-id", "retry-after"],
        )
    app.exception_handler(HTTPException)(_no_such_route)
    routes = _Routes(app, service)
    translator, models = service.translator, service.translator.models
    for prefix in ("/v1", "/openai/v1"):
        routes.post(f"{prefix}/completions", CompletionBody, translator.completion)
        routes.post(f"{prefix}/chat/completions", ChatBody, partial(translator.chat, ChatBody))
        routes.post(f"{prefix}/responses", ResponsesBody, partial(translator.chat, ResponsesBody))
        app.include_router(_model_routes(models), prefix=prefix, dependencies=[Depends(routes.check_key)])
    routes.post("/v1/messages", MessagesBody, partial(translator.chat, MessagesBody))
    routes.post("/v1/messages/count_tokens", CountBody, translator.count_tokens)
    routes.post("/v1/load_lora_adapter", LoadAdapterBody, models.load, updates_adapters=True)
    routes.post("/v1/unload_lora_adapter", UnloadAdapterBody, models.unload, updates_adapters=True)
    routes.post("/tokenize", TokenizeBody, translator.tokenize)
    routes.post("/detokenize", DetokenizeBody, translator.detokenize)
    app.include_router(_probes(service, version))
    _, schemas = models_json_schema([(body, "validation") for body in routes.bodies], ref_template=_SCHEMAS)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


class _Routes:
    """Those that take a body."""

    def __init__(self, app: FastAPI, service: Service) -> None:
        self._app, self._service = app, service
        self.bodies: dict[type[BaseModel], None] = {}

    async def check_key(self, request: Request) -> None:
        record_of(request.scope).key = authorise(request.headers, self._service.config.api_keys)

    def post(self, path: str, body: type[BaseModel], reader: Reader, *, updates_adapters: bool = False) -> None:
        service = self._service

        async def answer(request: Request) -> Response:
            await self.check_key(request)
            if updates_adapters and not service.config.updates_adapters:
                cure = f"Start it with {UPDATING_VARIABLES[0]}=1, or name them in --lora-modules."
                raise ApiError(404, f"This server does not load or unload adapters while it runs. {cure}")
            return Exchange(service, reader, service.adapter_updates if updates_adapters else None)

        self.bodies[body] = None
        content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=body.__name__)}}}
        takes = {"requestBody": {"required": True, "content": content}}
        self._app.post(path, name=body.__name__.removesuffix("Body"), openapi_extra=takes)(answer)


def _model_routes(models: Models) -> APIRouter:
    router = APIRouter()

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": models.cards()}

    @router.get("/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        return models.card(model)

    return router


def _probes(service: Service, version: str) -> APIRouter:
    router = APIRouter()

    @router.get("/version")
    async def show_version() -> dict[str, Any]:
        return {"version": version}

    @router.get("/v2/health/live")
    async def live() -> dict[str, Any]:
        if service.failed:
            service.admission.require_open()
        return {"live": True}

    @router.get("/health")
    @router.get("/v2/health/ready")
    async def ready() -> dict[str, Any]:
        service.admission.require_open()
        return {"ready": True}

    @router.get("/v2/models/{model:path}/ready")
    async def model_ready(model: str) -> dict[str, Any]:
        service.translator.models.require(model)
        service.admission.require_open()
        return {"name": model, "ready": True}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}. GET /openapi.json lists the routes."
    return ApiError(error.status_code, message).response(request.scope["path"], error.headers)
