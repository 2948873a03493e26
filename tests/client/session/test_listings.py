from msgspec.structs import replace

import underseal
from support.service import refresh_logs
from underseal_sandbox import Sandbox


def test_a_model_that_no_node_serves_is_listed_last_and_is_not_running():
    def with_idle_model(manifest):
        (release,) = manifest.releases
        idle = replace(release.models[0], name="idle", context_length=512)
        return replace(manifest, releases=(replace(release, models=(idle, *release.models)),))

    with Sandbox() as sandbox:
        sandbox.publisher.append(with_idle_model)
        sandbox.publisher.cosign().require()
        refresh_logs(sandbox)
        with underseal.Client(sandbox.service) as client:
            served, idle = client.get("/v1/models").json()["data"]
            assert (served["id"], idle["id"], idle["context_length"]) == ("stand-in", "idle", 512)
            assert [one["name"] for one in client.get("/api/ps").json()["models"]] == ["stand-in"]
