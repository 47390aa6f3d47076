"""What a miniature's API server keeps of the deployment's options, and what it then settles."""

from argparse import Namespace

from pytest_vllm_guard.engine import second_act
from pytest_vllm_guard.engine.judgements import Deployment, Judgement
from pytest_vllm_guard.engine.server import options


def fitted(unusable=(), has_a_key=False, **given):
    usual = dict.fromkeys(["middleware", "api_key", "api_server_count", "data_parallel_size"])
    found = Namespace(**usual | given)
    return found, list(options.fit(found, unusable, has_a_key))


def test_usable_options_stay():
    found, differs = fitted(middleware=["a.B"], chat_template="t.jinja", ssl_certfile="c.pem")
    assert (found.middleware, found.chat_template, found.ssl_certfile) == (
        ["a.B"],
        "t.jinja",
        "c.pem",
    )
    assert (found.api_key, differs) == (None, [])


def test_only_what_the_checks_could_not_use_is_left_out():
    unusable = ["--middleware a.B", "--ssl-certfile"]
    found, differs = fitted(unusable, middleware=["a.B", "a.C"], ssl_certfile="c", ssl_keyfile="k")
    assert (found.middleware, found.ssl_certfile, found.ssl_keyfile) == (["a.C"], None, None)
    assert differs == [f"It goes without {each}." for each in unusable]


def test_the_deployments_key_never_reaches_the_server():
    for found, _ in (fitted(api_key=["production"]), fitted(has_a_key=True)):
        assert len(found.api_key) == 1
        assert found.api_key != ["production"]


def test_it_listens_on_no_socket_that_the_deployment_names():
    found, differs = fitted(uds="/run/vllm.sock", data_parallel_size=8)
    assert (found.uds, found.api_server_count, len(differs)) == (None, 1, 2)


def test_the_server_settles_only_what_was_left_open():
    adapters = [Judgement(f"--lora-modules {name}", "not_checked") for name in "ab"]
    failed = Judgement("--chat-template", "failed")
    full_size = Deployment(
        "", judgements=[*adapters, failed], unexercised=["--port", "--root-path"]
    )
    passed = ["--lora-modules a", "--root-path", "--chat-template"]
    served = Deployment("", judgements=[Judgement(each, "passed") for each in passed])
    second_act.take_judgements(full_size, served)
    assert full_size.unexercised == ["--port"]
    assert {each.subject: each.outcome for each in full_size.judgements} == {
        "--lora-modules a": "passed",
        "--lora-modules b": "not_checked",
        "--chat-template": "failed",
        "--root-path": "passed",
    }


def test_an_adapter_that_only_the_miniature_finds_wrong_fails_the_deployment():
    full_size = Deployment("", judgements=[Judgement("--lora-modules a", "not_checked")])
    wrong = Judgement("--lora-modules a", "failed", "another model", "adapter_of_another_model")
    second_act.take_judgements(full_size, Deployment("", judgements=[wrong]))
    assert full_size.judgements == [wrong]
