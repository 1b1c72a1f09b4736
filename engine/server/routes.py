"""The routes."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response, params
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from engine.installation.version import installed_version
from engine.server.api.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    LoadAdapterBody,
    TokenizeBody,
    UnloadAdapterBody,
)
from engine.server.api.errors import ApiError
from engine.server.config import UPDATING_VARIABLES
from engine.server.exchange import Exchange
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
    for prefix in ("/v1", "/openai/v1"):
        app.include_router(_openai_routes(service), prefix=prefix)
    app.include_router(_adapter_routes(service), prefix="/v1")
    app.include_router(_tokenizer_routes(service))
    app.include_router(_probes(service, version))
    bodies = (CompletionBody, ChatBody, TokenizeBody, DetokenizeBody, LoadAdapterBody, UnloadAdapterBody)
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_SCHEMAS)
    document = app.openapi()
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _key_check(service: Service) -> Sequence[params.Depends]:
    async def check(request: Request) -> None:
        record_of(request.scope).key = authorise(request.headers, service.config.api_keys)

    return [Depends(check)]


def _tokenizer_routes(service: Service) -> APIRouter:
    router = APIRouter(dependencies=_key_check(service))

    @router.post("/tokenize", openapi_extra=_takes(TokenizeBody))
    async def tokenize() -> Response:
        return Exchange(service, service.readers.tokenize)

    @router.post("/detokenize", openapi_extra=_takes(DetokenizeBody))
    async def detokenize() -> Response:
        return Exchange(service, service.readers.detokenize)

    return router


def _adapter_routes(service: Service) -> APIRouter:
    async def require_opt_in() -> None:
        if not service.config.updates_adapters:
            cure = f"Start it with {UPDATING_VARIABLES[0]}=1, or name them in --lora-modules."
            raise ApiError(404, f"This server does not load or unload adapters while it runs. {cure}")

    router = APIRouter(dependencies=[*_key_check(service), Depends(require_opt_in)])

    @router.post("/load_lora_adapter", openapi_extra=_takes(LoadAdapterBody))
    async def load_lora_adapter() -> Response:
        return Exchange(service, service.readers.models.load, service.adapter_updates)

    @router.post("/unload_lora_adapter", openapi_extra=_takes(UnloadAdapterBody))
    async def unload_lora_adapter() -> Response:
        return Exchange(service, service.readers.models.unload, service.adapter_updates)

    return router


def _openai_routes(service: Service) -> APIRouter:
    models = service.readers.models
    router = APIRouter(dependencies=_key_check(service))

    @router.post("/completions", openapi_extra=_takes(CompletionBody))
    async def create_completion() -> Response:
        return Exchange(service, service.read_completion)

    @router.post("/chat/completions", openapi_extra=_takes(ChatBody))
    async def create_chat_completion() -> Response:
        return Exchange(service, service.read_chat)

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
        service.require_model(model)
        service.admission.require_open()
        return {"name": model, "ready": True}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _takes(body: type[BaseModel]) -> dict[str, Any]:
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}. GET /openapi.json lists the routes."
    return ApiError(error.status_code, message).response(error.headers)
