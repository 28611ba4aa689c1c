"""Mistakes that can be named before Ray is started."""

import os
import ssl

from serving.config.settings import Secrets, Settings, read_defaults, read_models
from serving.errors import invalid, unusable
from serving.gateway.net.tls import server_context
from serving.lifecycle import controller
from serving.sources.scan import explain_missing, explain_mistake
from serving.storage import check_installed, local_path


def check_models(settings: Settings, patient: bool) -> None:
    """Among several models, one bad path is only a warning, which the watcher gives."""
    config, models = settings.config, read_models(settings.config)
    controller.check(settings, models)
    for model in models:
        check_installed(model.base_path)
    if config.model_root:
        check_installed(config.model_root)
        read_defaults(config)
        root = local_path(config.model_root)
        if root and not (root.is_dir() or patient or config.ray_address):
            raise unusable(f"Found no folder {root} (--model_root).")
    if (
        config.model_config_file
        or config.ray_address
        or not models
        or not (path := local_path(models[0].base_path))
    ):
        return
    if mistake := explain_mistake(str(path), os.listdir(path) if path.is_dir() else ()):
        raise unusable(mistake)
    if not path.is_dir() and not patient:
        raise unusable(explain_missing(str(path)))


def check_tls(secrets: Secrets) -> None:
    for flag, tls in (
        ("ssl_config_file", secrets.grpc_tls),
        ("rest_ssl_config_file", secrets.rest_tls),
    ):
        try:
            server_context(tls, "h2")
        except ssl.SSLError as error:
            raise invalid(f"--{flag}: its key or certificates are not valid ({error}).") from error
