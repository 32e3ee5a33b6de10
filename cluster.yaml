# An AWS cluster with a CPU head node and autoscaled GPU spot workers. Run `ray up cluster.yaml` from this folder.
# docs/clusters.md has the full instructions. This file has never been run on AWS.
cluster_name: raypipe
max_workers: 4
idle_timeout_minutes: 5
upscaling_speed: 1.0

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false  # The disk of a stopped node would still be billed.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # No stage runs on the head node. It prepares the data, and holds the model's files for the workers.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: raypipe-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
  gpu_worker:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}  # Four A10G GPUs with 24 GB each.
    node_config:
      InstanceType: g5.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: raypipe-worker}  # Each stage writes to the bucket itself.
      BlockDeviceMappings: *disk

file_mounts:
  ~/source/raypipe: ./raypipe
  ~/source/pyproject.toml: ./pyproject.toml
  ~/source/README.md: ./README.md
  ~/source/LICENSE: ./LICENSE
cluster_synced_files: []

initialization_commands: []
setup_commands:
  - test -x ~/venv/bin/pip || (sudo apt-get update -q && sudo apt-get install -qy python3-venv && python3 -m venv ~/venv)
  - grep -q venv/bin ~/.bashrc || echo 'export PATH="$HOME/venv/bin:$PATH"' >> ~/.bashrc
  # This torch needs NVIDIA driver 580 or later, and a card no older than the T4.
  - ~/venv/bin/pip install --quiet torch==2.13.0 boto3 ~/source
head_setup_commands: []
worker_setup_commands: []

# The dashboard listens only on the head node's loopback interface. `ray dashboard cluster.yaml` tunnels to it over SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_worker_niceness=0 ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
