# millpond serve --cluster examples/simulated-cluster.yaml
#
# Ray's real autoscaler, over nodes on this machine that declare GPUs and train on the CPU.
# Nothing is rented, and the prices are made up.
cluster_name: simulated
max_workers: 4
idle_timeout_minutes: 1
provider:
  type: external
  module: millpond_serve.simulated.Provider
  region: simulated
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true
  launch_multiple: true
auth: {}
head_node_type: ray.head.default  # the one name that Ray's local nodes allow
available_node_types:
  ray.head.default:
    resources: {CPU: 0}
    node_config: {}
    max_workers: 0
  sim-l4-1:
    resources: {CPU: 2, GPU: 1}
    labels: {millpond.io/offering: sim-l4-1, millpond.io/gpu: L4, millpond.io/hourly-usd: "0.85", millpond.io/boot-seconds: "5"}
    node_config: {}
    max_workers: 2
  sim-h100-1:
    resources: {CPU: 2, GPU: 1}
    labels: {millpond.io/offering: sim-h100-1, millpond.io/gpu: H100, millpond.io/hourly-usd: "3.60", millpond.io/boot-seconds: "5"}
    node_config: {}
    max_workers: 2
  sim-h100-2:
    resources: {CPU: 2, GPU: 2}
    labels: {millpond.io/offering: sim-h100-2, millpond.io/gpu: H100, millpond.io/hourly-usd: "7.20", millpond.io/boot-seconds: "5"}
    node_config: {}
    max_workers: 1
  sim-a100-1:  # the cheapest, and never to be had
    resources: {CPU: 2, GPU: 1}
    labels: {millpond.io/offering: sim-a100-1, millpond.io/gpu: A100-80G, millpond.io/hourly-usd: "0.10", millpond.io/boot-seconds: "5"}
    node_config: {out_of_stock: true}
    max_workers: 2
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
