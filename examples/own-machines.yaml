# ray up examples/own-machines.yaml, from the checkout. The machines need ssh, rsync and Python 3.11+.
cluster_name: tenserve
provider:
  type: local
  head_ip: 192.0.2.10 # CHANGE
  worker_ips: [192.0.2.11, 192.0.2.12] # CHANGE
auth:
  ssh_user: ubuntu # CHANGE
min_workers: 2
max_workers: 2
file_mounts:
  ~/tenserve: .
rsync_exclude: [.git, .venv, build]
rsync_filter: [.gitignore]
setup_commands:
  - python3 -m venv ~/venv && ~/venv/bin/pip install -c ~/tenserve/requirements.lock "$HOME/tenserve[s3]"
  - grep -q tenserve/ray.env ~/.bashrc || echo '. ~/venv/bin/activate; . ~/tenserve/ray.env' >> ~/.bashrc
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy ~/tenserve/serve.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
