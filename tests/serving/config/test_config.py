import json

import pytest

from serving.config import flags, model_file, reload_rules
from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.config.settings import parse_batching, read_settings
from serving.errors import ServingError, redact
from serving.protocol import protos

PROTO = """# A comment
model_config_list {
  config {
    name: "m" base_path: "/models/m" model_platform: "tensorflow"
    model_version_policy { specific { versions: 1 versions: 10 } }
    version_labels { key: "no" value: 10 }
  }
}
"""
YAML = """# A comment
models:
  - name: m

    base_path: /models/m
    model_platform: tensorflow
    model_version_policy: {specific: {versions: [1, 010]}}
    version_labels: {no: 10}
"""
MODEL = {
    "name": "m",
    "base_path": "/models/m",
    "model_platform": "tensorflow",
    "model_version_policy": {"specific": {"versions": [1, 10]}},
    "version_labels": {"no": 10},
}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.config", PROTO),
        ("a.YML", YAML),
        ("a.yaml", YAML.replace("base_path", "Base_Path")),
        ("a.json", json.dumps({"models": [MODEL]}, indent="\t")),
    ],
)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_every_form_reads_alike(name, text, saved):
    models = model_file.parse(saved(text).encode(), name)
    assert models == (ModelConfig.read(MODEL),)
    assert model_file.parse(model_file.to_yaml(models).encode(), "b.yaml") == models


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", " \n", "empty"),
        ("a.yaml", "models:", "models: Input should be"),
        ("a.yaml", "- a", "needs a `models:` list"),
        ("a.yaml", YAML.replace("base_path", "base_paht"), r"models\[0\].*Did you mean base_path"),
        ("a.yaml", YAML + "    name: n", "line 9: 'name' is given twice"),
        ("a.yaml", YAML + "  - {name: m, base_path: /b}", "multiple times"),
        ("a.yaml", YAML.replace("/models/m", "m"), "absolute path"),
        ("a.yaml", YAML.replace("tensorflow", "torch"), "No loader for 'torch'"),
        ("a.yaml", YAML + "    traffic: {stabel: 1}", "neither a version nor a label"),
        ("a.yaml", YAML + "    rollout:", "blank"),
        ("a.yaml", YAML + "    batching: {max_batch_size: 0}", "max_batch_size"),
        ("a.yaml", YAML + "\t x", "line 9"),
        ("a.yaml", "[" * 5000, "not valid YAML"),
        ("a.json", '{"models": [], "models": []}', "given twice"),
        ("a.config", "# nothing", "needs a model_config_list"),
        ("a.config", PROTO.replace("base_path", "base"), 'line 4.*no field named "base"'),
        ("a.config", PROTO[:-3], "Expected"),
        ("a.config", PROTO.replace("name:", "model_type: TENSORFLOW name:"), "model_type"),
    ],
    ids=range(18),
)
def test_a_bad_file_names_the_cause(name, text, message):
    with pytest.raises(ServingError, match=message):
        model_file.parse(text.encode(), name)


def test_a_name_may_be_any_text_without_control_characters():
    assert ModelConfig.read(MODEL | {"name": "a \U0001f469\u200d\U0001f3a8"}).name.endswith(
        "\U0001f3a8"
    )
    with pytest.raises(ServingError, match="control character"):
        ModelConfig.read(MODEL | {"name": "a\nb"})


def test_utf16_is_named():
    with pytest.raises(ServingError, match="Save it as UTF-8"):
        model_file.parse(YAML.encode("utf-16"), "a.yaml")


def test_no_cut_of_a_file_counts_as_only_adding():
    text = YAML + "  - {name: n, base_path: /n}"
    whole, parsed = model_file.parse(text.encode(), "a.yaml"), 0
    for size in range(len(text)):
        try:
            cut = model_file.parse(text[:size].encode(), "a.yaml")
        except ServingError:
            continue
        parsed += 1
        assert not model_file.only_adds(whole, cut)
    assert parsed


def test_a_reload_keeps_the_settings_that_it_has_no_field_for():
    old = ModelConfig.read(MODEL | {"batching": True, "replicas": 2})
    (new,) = model_file.keep_own_settings([old], [ModelConfig(name="m", base_path="/n")])
    assert (new.base_path, new.version_labels, new.replicas.max, new.batching) == (
        "/n",
        {},
        2,
        old.batching,
    )


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/models/n", True),
        ("/extra/a/b", True),
        ("s3://b/team/n", True),
        ("/models/../etc", False),
        ("/extra2/a", False),
        ("s3://other", False),
        ("s3://other/../b/team/n", False),
        ("s3://b/team/../x", False),
        ("file:///tmp/x", False),
        ("/models/n::http://x", False),
    ],
)
def test_where_a_reload_without_a_token_may_point(path, allowed):
    arguments = (
        [ModelConfig(name="n", base_path=path)],
        [],
        ["/models/m", "s3://b/team/m", "s3://c"],
        ["/extra"],
    )
    if allowed:
        assert reload_rules.check_paths(*arguments) is None
    else:
        with pytest.raises(ServingError, match="--reload_roots"):
            reload_rules.check_paths(*arguments)


def test_a_reload_gains_no_folder_that_others_use(tmp_path):
    for name, mode in (("open", 0o1777), ("private", 0o755), ("private/tmp", 0o1777)):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    for at_start, path in (
        ("/model", "/tmp"),
        ("file:///model", "/home"),
        (f"{tmp_path}/open/m", f"{tmp_path}/open/n"),
        (f"{tmp_path}/private/m", f"{tmp_path}/private/tmp"),
    ):
        with pytest.raises(ServingError, match="--reload_roots"):
            reload_rules.check_paths([ModelConfig(name="n", base_path=path)], [], [at_start], [])


@pytest.mark.parametrize(
    "use",
    ["? *a30\n: 1", "models: *a30", "models: [{name: *a30}]", "<<: {? *a30 : 1}", "z: &z [*z]"],
)
def test_nested_aliases_are_refused_at_once(use):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 31)]
    text = "\n".join([use] if "&z" in use else ["a0: &a0 [x]", *levels, use])
    with pytest.raises(ServingError, match=r"line \d+: (its aliases expand|a key must be plain)"):
        model_file.parse(text.encode(), "a.yaml")


def configured(*arguments):
    values, unknown = flags.parse(["--model_base_path=/m", *arguments])
    assert not unknown
    return ServerConfig.read(values)


def test_flags_are_spelled_as_tensorflow_serving_spells_them():
    config = configured(
        "--port=1",
        "--port=2",
        "--enable_batching",
        "--enable_model_warmup=0",
        "--saved_model_tags=serve,gpu",
        "--host",
        "::",
    )
    assert (config.port, config.enable_batching, config.enable_model_warmup) == (2, True, False)
    assert (config.saved_model_tags, config.host) == (("serve", "gpu"), "::")
    assert flags.parse(["--prot=1"])[1] == ["Unknown flag --prot. Did you mean --port?"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--port=x"], "port"),
        (["--port=8501"], "must differ"),
        (["--use_alts_credentials"], "ALTS"),
        (["--platform_config_file=/p"], "would replace"),
        (["--batching_parameters_file=/b"], "--enable_batching"),
        (["--mixed_precision=float16"], "bfloat16"),
        (
            [f"--tensorflow_{k}_parallelism=1" for k in ("intra_op", "inter_op", "session")],
            "or the two",
        ),
    ],
)
def test_flags_that_are_refused(arguments, message):
    with pytest.raises(ServingError, match=message):
        configured(*arguments)


def test_a_flag_without_effect_says_why():
    settings = read_settings(
        configured("--grpc_max_threads=9", "--grpc_channel_arguments=grpc.x=1")
    )
    assert [note.partition(" has no effect: ")[0] for note in settings.notes] == [
        "--grpc_max_threads",
        "The channel argument grpc.x",
    ]


@pytest.mark.parametrize(
    "data",
    [b"intra_op_parallelism_threads: 7 inter_op_parallelism_threads: 7", b"\x10\x07\x28\x07"],
)
def test_thread_flags_override_the_session_file(tmp_path, data):
    (tmp_path / "s").write_bytes(data)
    config = configured(
        f"--tensorflow_session_config_file={tmp_path}/s", "--tensorflow_inter_op_parallelism=2"
    )
    session = protos.ConfigProto.FromString(read_settings(config).load.session_config)
    assert (session.intra_op_parallelism_threads, session.inter_op_parallelism_threads) == (7, 2)


def test_batching_parameters():
    text = b"max_batch_size { value: 8 } batch_timeout_micros { value: 0 }"
    text += b"allowed_batch_sizes: 4 allowed_batch_sizes: 8"
    assert parse_batching(text).settings().allowed_sizes == (4, 8)
    with pytest.raises(ServingError, match="end with max_batch_size"):
        parse_batching(text.replace(b"value: 8", b"value: 9"))


@pytest.mark.parametrize(
    "text",
    [
        'server_key: "SECRET" server_crt: "x"',
        'server_key: "SECRET\nmore"',
        "server_key: SECRET",
        'client_verify: "SECRET"',
    ],
)
def test_a_bad_tls_file_is_not_quoted(tmp_path, text):
    (tmp_path / "ssl").write_text(text)
    with pytest.raises(ServingError, match="line 1") as caught:
        read_settings(configured(f"--ssl_config_file={tmp_path}/ssl"))
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(("ca", "problem"), [("", "is missing"), ("ca.crt", "must hold PEM text")])
def test_client_verification_needs_a_ca(tmp_path, ca, problem):
    pems = 'server_key: "-----BEGIN" server_cert: "-----BEGIN"'
    (tmp_path / "ssl").write_text(f'{pems} custom_ca: "{ca}" client_verify: true')
    with pytest.raises(ServingError, match=f"custom_ca {problem}"):
        read_settings(configured(f"--ssl_config_file={tmp_path}/ssl"))


@pytest.mark.parametrize(
    "text",
    ["s3://key:SEC/RET@bucket/m", "https://h/c.yaml?X-Amz-Signature=SECRET", "AccountKey=SECRET;x"],
)
def test_credentials_are_redacted(text):
    assert "RET" not in redact(f"Cannot read {text}: no")


@pytest.mark.parametrize("size", [-1, 2**31 - 1])
def test_an_unlimited_message_size_lifts_the_limit(size):
    config = configured(f"--grpc_channel_arguments=grpc.max_receive_message_length={size}")
    assert read_settings(config).listener.channel == {"max_receive_message_length": 2**31 - 1}


def test_flags_reach_the_loads_and_the_batching(tmp_path):
    (tmp_path / "b").write_text("max_batch_size { value: 7 }")
    settings = read_settings(
        configured(
            "--enable_signature_method_name_check",
            "--num_request_iterations_for_warmup=3",
            "--enable_batching",
            f"--batching_parameters_file={tmp_path}/b",
        )
    )
    assert (settings.load.check_method_names, settings.load.warmup_iterations) == (True, 3)
    assert settings.batching.max_batch_size == 7


@pytest.mark.parametrize("name", ["a.json", "a.yaml", "a.config", "a"])
def test_the_text_and_not_the_name_says_what_a_config_is(name):
    proto = '# Models\n\nmodel_config_list: { config { name: "m" base_path: "/m" } }'
    document = json.dumps({"models": [{"name": "m", "base_path": "/m"}]})
    assert model_file.parse(proto.encode(), name) == model_file.parse(document.encode(), name)


def test_negative_numbers_that_tensorflow_serving_takes():
    names = (
        "tensorflow_inter_op_parallelism",
        "tensorflow_intra_op_parallelism",
        "model_config_file_poll_wait_seconds",
    )
    values, _ = flags.parse([f"--{name}=-1" for name in names] + ["--op_libraries=a,/b.so"])
    settings = read_settings(ServerConfig.read(values | {"models": []}))
    model = ModelConfig(name="m", base_path="/m", op_libraries=("c",))
    assert (settings.load.session_config, settings.config.model_config_file_poll_wait_seconds) == (
        b"",
        0,
    )
    assert settings.load_options(model).op_libraries == ("a", "/b.so", "c")


@pytest.mark.parametrize(
    ("asked", "expected"),
    [({}, False), ({"openvino": True}, True), ({"load_on_demand": False}, True)],
)
def test_a_cold_call_waits_for_openvino_only_if_its_model_asks(asked, expected):
    settings = read_settings(ServerConfig.read({"load_on_demand": True, "models": []}))
    model = ModelConfig(name="m", base_path="/m", **asked)
    assert settings.load_options(model).openvino is expected
