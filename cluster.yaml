# ray up cluster.yaml, from the checkout. Fill in the lines marked CHANGE. See docs/cluster.md.
cluster_name: tenserve
max_workers: 4
idle_timeout_minutes: 10
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image ami-CHANGE # Ubuntu 24.04 with NVIDIA's driver
      # Any group that Ray creates opens ssh to the world, so bring your own.
      SecurityGroupIds: &groups [sg-CHANGE]
      IamInstanceProfile: {Name: CHANGE} # May start and stop workers, and read the bucket
      BlockDeviceMappings: &disks
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      IamInstanceProfile: {Name: CHANGE} # May read the bucket
      BlockDeviceMappings: *disks
file_mounts:
  ~/tenserve: .
rsync_exclude: [.git, .venv, build]
rsync_filter: [.gitignore]
setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3-venv
  - python3 -m venv ~/venv && ~/venv/bin/pip install -c ~/tenserve/requirements.lock "$HOME/tenserve[s3]" boto3
  - grep -q tenserve/ray.env ~/.bashrc || echo '. ~/venv/bin/activate; . ~/tenserve/ray.env' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands:
  - ~/venv/bin/pip install -c ~/tenserve/requirements.lock "$HOME/tenserve[gpu]"
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy ~/tenserve/serve.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
