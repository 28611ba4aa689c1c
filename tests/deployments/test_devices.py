from deployments.devices import claim_gpu


def test_a_swap_keeps_each_model_on_its_own_gpu(tmp_path):
    claims = ("a1", "A"), ("b1", "B"), ("b2", "B"), ("a2", "A")
    assert [claim_gpu(["0", "1"], *each, tmp_path) for each in claims] == ["0", "1", "1", "0"]


def test_a_versions_replicas_take_a_gpu_each(tmp_path):
    claim_gpu(["0", "1"], "b1", "B", tmp_path)
    assert [claim_gpu(["0", "1"], "a1", "A", tmp_path) for _ in range(2)] == ["1", "0"]
