# A Millpond cluster on GCP: a CPU head that runs the service, and GPU nodes that scale from zero.
# docs/clusters.md has the steps. Replace every my-project and my-bucket, and set the prices.
cluster_name: millpond
max_workers: 4
idle_timeout_minutes: 3  # paid by the operator; it is also how long `--reuse` finds a node

provider:
  type: gcp
  project_id: my-project
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # so that nothing trains here
    max_workers: 0
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
        - source: projects/my-project/zones/us-central1-a/disks/millpond-state
          deviceName: millpond-state
          autoDelete: false  # the database outlives the head
          type: PERSISTENT

  l4-1:
    resources: {CPU: 8, GPU: 1}
    labels:
      millpond.io/offering: l4-1
      millpond.io/gpu: L4
      millpond.io/hourly-usd: "0.85"  # the operator's to set
    min_workers: 0
    max_workers: 4
    node_config:
      machineType: g2-standard-8
      <<: &gpu_machine
        disks:
          - boot: true
            autoDelete: true
            type: PERSISTENT
            initializeParams:
              diskSizeGb: 400
              # torch's CUDA 13 builds need driver 580.
              sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
              diskType: zones/us-central1-a/diskTypes/pd-balanced
        serviceAccounts:  # for the bucket; Ray gives only the head an account
          - email: millpond-worker@my-project.iam.gserviceaccount.com
            scopes: [https://www.googleapis.com/auth/devstorage.read_write]
        scheduling: &ends_by_itself
          onHostMaintenance: TERMINATE
          automaticRestart: false
          maxRunDuration: {seconds: 86400}  # or a dead head would leave it billing
          instanceTerminationAction: DELETE

  l4-2:
    resources: {CPU: 24, GPU: 2}
    labels:
      millpond.io/offering: l4-2
      millpond.io/gpu: L4
      millpond.io/hourly-usd: "2.00"  # the operator's to set
    min_workers: 0
    max_workers: 2
    node_config:
      machineType: g2-standard-24
      <<: *gpu_machine

  a100-1:
    resources: {CPU: 12, GPU: 1}
    labels:
      millpond.io/offering: a100-1
      millpond.io/gpu: A100-80G
      millpond.io/hourly-usd: "5.07"  # the operator's to set
    min_workers: 0
    max_workers: 2
    node_config:
      machineType: a2-ultragpu-1g
      <<: *gpu_machine

  a100-2:
    resources: {CPU: 24, GPU: 2}
    labels:
      millpond.io/offering: a100-2
      millpond.io/gpu: A100-80G
      millpond.io/hourly-usd: "10.14"  # the operator's to set
    min_workers: 0
    max_workers: 1
    node_config:
      machineType: a2-ultragpu-2g
      <<: *gpu_machine

  h100-spot-1:  # GCP rents these sizes only as Spot machines, which it may take back
    resources: {CPU: 26, GPU: 1}
    labels:
      millpond.io/offering: h100-spot-1
      millpond.io/gpu: H100
      millpond.io/hourly-usd: "3.00"  # the operator's to set
      millpond.io/market: spot
    min_workers: 0
    max_workers: 2
    node_config:
      machineType: a3-highgpu-1g
      <<: *gpu_machine
      scheduling: {<<: *ends_by_itself, provisioningModel: SPOT}

  h100-spot-2:
    resources: {CPU: 52, GPU: 2}
    labels:
      millpond.io/offering: h100-spot-2
      millpond.io/gpu: H100
      millpond.io/hourly-usd: "6.00"  # the operator's to set
      millpond.io/market: spot
    min_workers: 0
    max_workers: 1
    node_config:
      machineType: a3-highgpu-2g
      <<: *gpu_machine
      scheduling: {<<: *ends_by_itself, provisioningModel: SPOT}

# Run `ray up` from this folder, which every node installs.
file_mounts:
  ~/millpond/client: client
  ~/millpond/platform: platform
  ~/millpond/serve: serve
  ~/millpond/train: train
  ~/millpond/pyproject.toml: pyproject.toml
  ~/millpond/constraints.txt: constraints.txt
  ~/millpond/README.md: README.md
rsync_exclude: ["**/__pycache__"]

initialization_commands: []
setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=300 update -qq
  - sudo apt-get -o DPkg::Lock::Timeout=300 install -qq --yes python3-venv python3-dev gcc
  - python3 -m venv ~/venv
  - ~/venv/bin/pip install --quiet --constraint ~/millpond/constraints.txt "$HOME/millpond[nf4]"
  - >-
    printf 'export %s\n' PATH=$HOME/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0
    RAY_USAGE_STATS_REPORT_URL=disabled HF_HUB_DISABLE_TELEMETRY=1 > ~/millpond.env
  - grep -q millpond.env ~/.bashrc || echo '. ~/millpond.env' >> ~/.bashrc
head_setup_commands:
  - ~/venv/bin/pip install --quiet google-api-python-client cryptography
  - >-
    disk=/dev/disk/by-id/google-millpond-state;
    (sudo blkid $disk || sudo mkfs.ext4 -q $disk) && sudo mkdir -p /var/lib/millpond &&
    (mountpoint -q /var/lib/millpond || sudo mount $disk /var/lib/millpond) &&
    sudo chown $(id -un) /var/lib/millpond
  - >-
    printf 'export %s\n' MILLPOND_HOME=/var/lib/millpond MILLPOND_STORAGE=gs://my-bucket/millpond
    MILLPOND_CLUSTER=$HOME/ray_bootstrap_config.yaml >> ~/millpond.env
worker_setup_commands: []

# The dashboard and the service listen on loopback. Reach them through ssh.
head_start_ray_commands:
  - sudo systemctl stop millpond || true
  - . ~/millpond.env; ray stop
  - >-
    . ~/millpond.env; ulimit -n 65536;
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - >-
    sudo systemd-run --unit=millpond --collect --uid=$(id -un) --property=Restart=on-failure
    --property=RestartSec=10 /bin/bash -c '. ~/millpond.env; exec millpond serve --ray-address auto'
worker_start_ray_commands:
  - . ~/millpond.env; ray stop
  - . ~/millpond.env; ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
