"""Glue, S3 and STS in moto, which checks each signature and permission."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import boto3
import pytest
import requests
from botocore.credentials import Credentials
from gateway import TABLE, WAREHOUSE, Gateway, serving
from harness import TOOLS, Home, free_port, server, write_orders
from pyiceberg.catalog import load_catalog
from pyiceberg.table import Table
from tls import behind_tls

REGION = "eu-north-1"
ORDERS = "lake.shop.orders"


@dataclass
class Aws:
    endpoint: str
    table: Table
    # May do everything.
    admin: Credentials
    # May read Glue and assume `role`, which may do everything.
    guest: Credentials
    role: str


def policy(*actions: str, **more: Any) -> str:
    statement = {"Effect": "Allow", "Action": actions, **(more or {"Resource": "*"})}
    return json.dumps({"Version": "2012-10-17", "Statement": [statement]})


def keys(family: str, user: Credentials) -> dict[str, str]:
    return {f"{family}.access-key-id": user.access_key, f"{family}.secret-access-key": user.secret_key}


def glue(endpoint: str) -> dict[str, str]:
    return {"type": "glue", "glue.endpoint": endpoint, "s3.endpoint": endpoint, "client.region": REGION}


@pytest.fixture(scope="module")
def aws(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Aws]:
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    with server([TOOLS / "python/bin/moto_server", "-H", "127.0.0.1", "-p", port], port, tmp_path_factory.mktemp("aws")):
        session = boto3.Session("dummy", "dummy", region_name=REGION)
        iam = session.client("iam", endpoint_url=endpoint)

        def user(name: str, *actions: str) -> Credentials:
            iam.create_user(UserName=name)
            iam.put_user_policy(UserName=name, PolicyName="own", PolicyDocument=policy(*actions))
            key = iam.create_access_key(UserName=name)["AccessKey"]
            return Credentials(key["AccessKeyId"], key["SecretAccessKey"])

        admin, guest = user("admin", "*"), user("guest", "glue:*", "sts:AssumeRole")
        trust = policy("sts:AssumeRole", Principal={"AWS": "*"})
        role = iam.create_role(RoleName="reader", AssumeRolePolicyDocument=trust)["Role"]["Arn"]
        iam.put_role_policy(RoleName="reader", PolicyName="own", PolicyDocument=policy("*"))
        s3 = session.client("s3", endpoint_url=endpoint)
        s3.create_bucket(Bucket="lake", CreateBucketConfiguration={"LocationConstraint": REGION})
        table = write_orders(load_catalog("lake", warehouse="s3://lake", **glue(endpoint), **keys("client", admin)))
        session.client("glue", endpoint_url=endpoint).create_table(DatabaseName="shop", TableInput={"Name": "csv"})
        requests.post(f"{endpoint}/moto-api/reset-auth", data=b"0", timeout=60).raise_for_status()
        yield Aws(endpoint, table, admin, guest, role)


@pytest.fixture(autouse=True)
def sts_is_moto(home: Home, aws: Aws) -> None:
    home.variables["AWS_ENDPOINT_URL_STS"] = aws.endpoint


def test_glue_by_the_properties_that_wrote_the_table(home: Home, aws: Aws) -> None:
    home.configure({**glue(aws.endpoint), **keys("client", aws.admin), "glue.id": "123456789012"})
    home.reads_orders(ORDERS)
    assert home.rows("sql", f"SELECT count(*) AS n FROM {ORDERS}") == [{"n": 5}]
    home.reads_orders(aws.table.location(), "--catalog=lake", "--guess-version")
    home.fails("did you mean `orders`", "log", "lake.shop.order")
    home.fails("did you mean `shop`", "log", "lake.shops.orders")
    home.fails("is not an Iceberg table", "log", "lake.shop.csv")


def test_glue_and_s3_each_have_their_own_keys(home: Home, aws: Aws) -> None:
    home.configure({**glue(aws.endpoint), **keys("glue", aws.guest), **keys("s3", aws.admin)})
    home.reads_orders(ORDERS)
    home.fails("catalog `lake`: it answered 4", "log", ORDERS, "--property=glue.secret-access-key=wrong")
    home.fails("denied", "log", ORDERS, "--property=s3.secret-access-key=wrong")


def test_a_role_in_the_properties_is_assumed_for_files(home: Home, aws: Aws) -> None:
    home.configure({**glue(aws.endpoint), **keys("client", aws.guest)})
    home.fails("denied", "log", ORDERS)
    home.reads_orders(ORDERS, f"--property=s3.role-arn={aws.role}")
    wrong = "--property=s3.secret-access-key=wrong"
    home.fails("cannot get AWS credentials", "log", ORDERS, f"--property=s3.role-arn={aws.role}", wrong)


@pytest.mark.parametrize("profile", ["plain", "assumed", "process"])
def test_a_profile_gives_keys_region_and_endpoint(home: Home, aws: Aws, profile: str) -> None:
    def lines(user: Credentials) -> str:
        return f"aws_access_key_id = {user.access_key}\naws_secret_access_key = {user.secret_key}\n"

    printed = {"Version": 1, "AccessKeyId": aws.admin.access_key, "SecretAccessKey": aws.admin.secret_key}
    home.write("keys.json", json.dumps(printed))
    home.write(".aws/credentials", f"[plain]\n{lines(aws.admin)}[guest]\n{lines(aws.guest)}")
    own = {
        "plain": "",
        "assumed": f"role_arn = {aws.role}\nsource_profile = guest",
        "process": "credential_process = cat keys.json",
    }
    home.write(".aws/config", f"[profile {profile}]\nregion = {REGION}\nendpoint_url = {aws.endpoint}\n{own[profile]}\n")
    # If the profile's endpoint were missed, the request would still stay on this machine.
    home.variables["https_proxy"] = aws.endpoint
    home.configure({"type": "glue"})
    home.variables["AWS_PROFILE"] = profile
    home.reads_orders(ORDERS)

    del home.variables["AWS_PROFILE"]
    home.variables.update(AWS_ACCESS_KEY_ID="outranked", AWS_SECRET_ACCESS_KEY="outranked")
    home.reads_orders(ORDERS, f"--property=client.profile-name={profile}")


def test_a_ca_bundle_is_trusted_for_glue_sts_and_s3(home: Home, aws: Aws) -> None:
    with behind_tls(int(aws.endpoint.rpartition(":")[2]), home.folder) as endpoint:
        home.variables["AWS_ENDPOINT_URL_STS"] = endpoint
        home.configure({**glue(endpoint), **keys("client", aws.guest), "s3.role-arn": aws.role})
        home.fails("UnknownIssuer", "log", ORDERS)
        home.fails("UnknownIssuer", "log", aws.table.metadata_location, "--catalog=lake")
        home.write(".aws/config", "[default]\nca_bundle = ca.pem\n")
        home.reads_orders(ORDERS)
        home.write(".aws/config", "")
        home.variables["AWS_CA_BUNDLE"] = "ca.pem"
        home.reads_orders(ORDERS)


def gateway(aws: Aws, service: str | None, **more: Any) -> Gateway:
    return Gateway(aws.admin, REGION, {"metadata": json.loads(aws.table.metadata.model_dump_json()), **more}, service)


def test_a_rest_catalog_with_sigv4(home: Home, aws: Aws) -> None:
    with serving(gateway(aws, "s3tables")) as catalog:
        signing = {"rest.sigv4-enabled": "true", "rest.signing-name": "s3tables", "rest.signing-region": REGION}
        store = {"s3.endpoint": aws.endpoint, **keys("client", aws.admin)}
        home.configure({"uri": catalog.uri, "warehouse": WAREHOUSE, **signing, **store})
        home.reads_orders(ORDERS)
        home.fails("The signature does not match", "log", ORDERS, "--property=rest.signing-name=glue")
        home.rows("log", ORDERS, "--property=credential=me:dummy")
        assert catalog.requests[-1][1]["original-authorization"] == "Bearer issued"


def test_remote_signing_by_the_current_keys(home: Home, aws: Aws) -> None:
    config = {"s3.remote-signing-enabled": "true", "s3.endpoint": aws.endpoint, "client.region": REGION}
    signing = {"remote-signing-config": {"properties": {"table": "7"}, "headers": {"X-Team": ["sales"]}}}
    with serving(gateway(aws, None, config=config, **signing)) as catalog:
        home.configure({"uri": catalog.uri, "token": "mine"})
        home.variables.update(AWS_ACCESS_KEY_ID="ambient", AWS_SECRET_ACCESS_KEY="ambient")
        home.reads_orders(ORDERS)
        path, headers, sent = catalog.requests[-1]
        assert (path, headers["x-team"], headers["authorization"]) == (f"{TABLE}/sign", "sales", "Bearer mine")
        assert (sent["properties"], sent["region"]) == ({"table": "7"}, REGION)


def test_remote_signing_by_pyicebergs_keys(home: Home, aws: Aws) -> None:
    with serving(gateway(aws, None, config={"s3.signer": "S3V4RestSigner", "token": "for-table"})) as catalog:
        home.configure({"uri": catalog.uri, "token": "mine", "s3.endpoint": aws.endpoint})
        home.reads_orders(ORDERS)
        path, headers, _ = catalog.requests[-1]
        assert (path, headers["authorization"]) == ("/v1/aws/s3/sign", "Bearer for-table")
