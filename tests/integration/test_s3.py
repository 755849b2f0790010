"""A run on S3, served by moto on loopback, for a user whose policy allows only one prefix."""

import json

import boto3
import pytest
from moto.core import enable_iam_authentication
from moto.server import ThreadedMotoServer

import visgain
from tests.samples import MIXED, write_json
from visgain import VisgainError

POLICY = {
    "Version": "2012-10-17",
    "Statement": [
        {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": "*"},
        {"Effect": "Allow", "Action": ["s3:*Object*"], "Resource": "arn:aws:s3:::lab/team/*"},
    ],
}


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    environment = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "admin",
        "AWS_SECRET_ACCESS_KEY": "admin",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    session = boto3.Session()
    session.client("s3").create_bucket(Bucket="lab", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    iam = session.client("iam")
    iam.create_user(UserName="user")
    iam.put_user_policy(UserName="user", PolicyName="prefix", PolicyDocument=json.dumps(POLICY))
    key = iam.create_access_key(UserName="user")["AccessKey"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", key["SecretAccessKey"])
    with enable_iam_authentication():
        yield "s3://lab"
    server.stop()


def test_a_run_is_written_and_replaced_under_one_prefix(bucket, tmp_path, images, idefics3, monkeypatch):
    for index, records in enumerate((MIXED, MIXED[:4])):
        monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / f"scorer-{index}"))
        data = write_json(tmp_path / "data.json", records)
        scored_count = visgain.score(data, images, f"{bucket}/team/run", model=idefics3)["scored"]
        monkeypatch.setenv("VISGAIN_CACHE", str(tmp_path / "selector"))
        assert visgain.select(f"{bucket}/team/run")["records_total"] == scored_count
    with pytest.raises(VisgainError, match="PermissionError"):
        visgain.score(data, images, f"{bucket}/other/run", model=idefics3)
