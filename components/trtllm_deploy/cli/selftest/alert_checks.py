"""`selftest --alerts`: has Alertmanager send one alert, and says what came back."""

from collections.abc import Iterator

from ...inference.model_checks import Outcome
from ...inference.openai_api import Json
from ...node.protocol.errors import Failure
from ...ssh import remote_node
from ..deployment import Deployment


def rows(deployment: Deployment) -> Iterator[tuple[str, Outcome]]:
    try:
        with deployment.session(deployment.first_host) as session:
            yield "delivery", outcome(remote_node.call(session, "test-alert", {}))
    except Failure as error:
        yield "delivery", Outcome("fail", str(error))


def outcome(test: Json) -> Outcome:
    if not test["receiver"]:
        remedy = "Run `pulumi config set --secret alertWebhook`, and then `pulumi up`."
        return Outcome("fail", "Alerts go nowhere: there is no webhook.", remedy)
    by = f"Alertmanager's {test['receiver']} receiver"
    if test["sent"] and not test["failed"]:
        return Outcome("pass", f"The service accepted a test alert from {by}.")
    what = "was refused or not delivered" if test["sent"] else "got no answer"
    remedy = "Check alertWebhook, and that monitoring.webhookFormat names its service."
    return Outcome("fail", f"A test alert from {by} {what}. {test['log']}".strip(), remedy)
