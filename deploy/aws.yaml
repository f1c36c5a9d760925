# A Millpond cluster on AWS: a CPU head that runs the service, and GPU nodes that scale from zero.
# docs/clusters.md has the steps. Replace my-bucket and every us-east-1, and set the prices.
# The service makes no key by itself here. After `ray up`, make the first with:
#   ray exec deploy/aws.yaml 'millpond keys create --team default --operator'
cluster_name: millpond
max_workers: 4
idle_timeout_minutes: 3  # paid by the operator; it is also how long `--reuse` finds a node

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # that of the database's volume
  cache_stopped_nodes: false  # or an idle node is only stopped, and its disk is still billed

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # so that nothing trains here
    max_workers: 0
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 100, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
      IamInstanceProfile: {Name: millpond-head}  # Ray's own cannot give workers their role
      MetadataOptions: {HttpTokens: required}

  # The next size of each of these has four or eight GPUs, and a job takes a whole node.
  l4-1:
    resources: {CPU: 8, GPU: 1}
    labels:
      millpond.io/offering: l4-1
      millpond.io/gpu: L4
      millpond.io/hourly-usd: "1.05"  # the operator's to set
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: g6.2xlarge
      <<: &gpu_machine
        # Its driver must be 580 or newer, for torch's CUDA 13 builds. Ray's default has CUDA 11.
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 400, VolumeType: gp3, Throughput: 500, Encrypted: true, DeleteOnTermination: true}
        IamInstanceProfile: {Name: millpond-worker}  # for the bucket; Ray gives only the head one
        MetadataOptions: {HttpTokens: required}
        # It ends by itself after a day, or a dead head would leave it billing.
        InstanceInitiatedShutdownBehavior: terminate
        UserData: |
          #cloud-config
          bootcmd: [systemd-run --on-boot=24h systemctl poweroff]

  a10g-1:
    resources: {CPU: 8, GPU: 1}
    labels:
      millpond.io/offering: a10g-1
      millpond.io/gpu: A10G
      millpond.io/hourly-usd: "1.30"  # the operator's to set
    min_workers: 0
    max_workers: 2
    node_config:
      InstanceType: g5.2xlarge
      <<: *gpu_machine

  l40s-1:
    resources: {CPU: 8, GPU: 1}
    labels:
      millpond.io/offering: l40s-1
      millpond.io/gpu: L40S
      millpond.io/hourly-usd: "2.30"  # the operator's to set
    min_workers: 0
    max_workers: 2
    node_config:
      InstanceType: g6e.2xlarge
      <<: *gpu_machine

  l40s-spot-1:
    resources: {CPU: 8, GPU: 1}
    labels:
      millpond.io/offering: l40s-spot-1
      millpond.io/gpu: L40S
      millpond.io/hourly-usd: "1.20"  # the operator's to set
      millpond.io/market: spot
    min_workers: 0
    max_workers: 2
    node_config:
      InstanceType: g6e.2xlarge
      <<: *gpu_machine
      InstanceMarketOptions: {MarketType: spot}

  h100-1:
    resources: {CPU: 16, GPU: 1}
    labels:
      millpond.io/offering: h100-1
      millpond.io/gpu: H100
      millpond.io/hourly-usd: "6.95"  # the operator's to set
    min_workers: 0
    max_workers: 2
    node_config:
      InstanceType: p5.4xlarge
      <<: *gpu_machine

# Run `ray up` from the top of the checkout, which every node installs.
file_mounts:
  ~/millpond/client: client
  ~/millpond/platform: platform
  ~/millpond/serve: serve
  ~/millpond/train: train
  ~/millpond/pyproject.toml: pyproject.toml
  ~/millpond/constraints.txt: constraints.txt
  ~/millpond/README.md: README.md
  ~/millpond/attach_volume.py: deploy/attach_volume.py
rsync_exclude: ["**/__pycache__"]

initialization_commands: []
setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=300 update -qq
  - sudo apt-get -o DPkg::Lock::Timeout=300 install -qq --yes python3-venv python3-dev gcc bubblewrap
  # Users' graders run in bubblewrap, which needs user namespaces. Ubuntu grants them by program.
  - >-
    printf '%s\n' 'abi <abi/4.0>,' 'profile bwrap /usr/bin/bwrap flags=(unconfined) {' '  userns,' '}'
    | sudo tee /etc/apparmor.d/bwrap > /dev/null && sudo apparmor_parser --replace /etc/apparmor.d/bwrap
  - python3 -m venv ~/venv
  - ~/venv/bin/pip install --quiet --constraint ~/millpond/constraints.txt "$HOME/millpond[nf4]"
  - install --directory --mode=700 ~/ray-tmp  # Ray opens the folder that it makes to all users
  - >-
    printf 'export %s\n' PATH=$HOME/venv/bin:$PATH RAY_TMPDIR=$HOME/ray-tmp RAY_USAGE_STATS_ENABLED=0
    RAY_USAGE_STATS_REPORT_URL=disabled HF_HUB_DISABLE_TELEMETRY=1 > ~/millpond.env
  - grep -q millpond.env ~/.bashrc || echo '. ~/millpond.env' >> ~/.bashrc
head_setup_commands:
  - ~/venv/bin/pip install --quiet boto3
  - >-
    disk=$(~/venv/bin/python ~/millpond/attach_volume.py us-east-1 millpond-state) &&
    (sudo blkid $disk || sudo mkfs.ext4 -q $disk) && sudo mkdir -p /var/lib/millpond &&
    (grep -q /var/lib/millpond /etc/fstab ||
    echo $disk /var/lib/millpond ext4 defaults,nofail 0 2 | sudo tee -a /etc/fstab) &&
    (mountpoint -q /var/lib/millpond || sudo mount /var/lib/millpond) &&
    sudo chown $(id -un) /var/lib/millpond
  - >-
    printf 'export %s\n' MILLPOND_HOME=/var/lib/millpond 'MILLPOND_STORAGE=s3://my-bucket/millpond?region=us-east-1'
    MILLPOND_CLUSTER=$HOME/ray_bootstrap_config.yaml >> ~/millpond.env
worker_setup_commands: []

# The dashboard and the service listen on loopback. Reach them through ssh.
# systemd runs both Ray and the service, so that they come back after a crash or a reboot.
head_start_ray_commands:
  - sudo systemctl stop millpond millpond-ray || true
  - . ~/millpond.env; ray stop
  # `ray up` tells the head who it is through variables, which a reboot would lose.
  - umask 077; export -p | sed -n '/^declare -x RAY_/p' > ~/ray-head.env
  - |
    sudo tee /etc/systemd/system/millpond-ray.service > /dev/null <<UNIT
    [Unit]
    Description=Ray's head, for Millpond
    Wants=network-online.target
    After=network-online.target
    RequiresMountsFor=/var/lib/millpond
    [Service]
    User=$(id -un)
    LimitNOFILE=65536
    # This is ray start without the Ray Client server, whose failure would end the whole head.
    ExecStart=/bin/bash -c '. ~/ray-head.env; . ~/millpond.env; exec python -P -m millpond_train.node_internals start --head --block --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml'
    ExecStartPost=/bin/bash -c '. ~/millpond.env; until ray job list --address http://127.0.0.1:8265 &> /dev/null; do sleep 2; done'
    TimeoutStartSec=300
    OOMPolicy=continue
    Restart=always
    RestartSec=30
    [Install]
    WantedBy=multi-user.target
    UNIT
  - |
    sudo tee /etc/systemd/system/millpond.service > /dev/null <<UNIT
    [Unit]
    Description=Millpond
    Wants=millpond-ray.service
    After=millpond-ray.service
    PartOf=millpond-ray.service
    RequiresMountsFor=/var/lib/millpond
    [Service]
    User=$(id -un)
    ExecStart=/bin/bash -c '. ~/millpond.env; exec millpond serve --ray-address auto'
    Restart=always
    RestartSec=10
    [Install]
    WantedBy=multi-user.target
    UNIT
  - sudo systemctl daemon-reload && sudo systemctl enable --now millpond-ray millpond
worker_start_ray_commands:
  - . ~/millpond.env; ray stop
  - . ~/millpond.env; ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
