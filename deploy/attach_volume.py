"""Attaches an EBS volume to this machine by its Name tag, and prints the path of its device.

aws.yaml runs this on the head, since EC2 cannot launch a machine with an existing volume.
"""

import sys
import time
from pathlib import Path

import boto3

_INSTANCE_ID = Path("/var/lib/cloud/data/instance-id")
_DEVICES = Path("/dev/disk/by-id")
_SECONDS_TO_APPEAR = 120


def attach(region: str, name: str, instance: str) -> str:
    ec2 = boto3.client("ec2", region_name=region)
    volumes = ec2.describe_volumes(Filters=[{"Name": "tag:Name", "Values": [name]}])["Volumes"]
    if len(volumes) != 1:
        sys.exit(f"{len(volumes)} volumes in {region} are named {name}. There must be one.")
    volume = str(volumes[0]["VolumeId"])
    if instance not in (one["InstanceId"] for one in volumes[0]["Attachments"]):
        ec2.get_waiter("volume_available").wait(VolumeIds=[volume])  # an old head may be ending
        ec2.attach_volume(VolumeId=volume, InstanceId=instance, Device="/dev/sdf")
    return volume


def device_of(volume: str) -> Path:
    device = _DEVICES / f"nvme-Amazon_Elastic_Block_Store_{volume.replace('-', '')}"
    for _ in range(_SECONDS_TO_APPEAR):
        if device.exists():
            return device
        time.sleep(1)
    sys.exit(f"{volume} is attached, but {device} has not appeared. Run `ray up` again.")


if __name__ == "__main__":
    print(device_of(attach(sys.argv[1], sys.argv[2], _INSTANCE_ID.read_text().strip())))
