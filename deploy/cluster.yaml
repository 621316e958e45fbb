# A cluster on AWS, for Ray's launcher. Set the image, your own address range, and instance profiles that may use the
# bucket. The dashboard listens on the head's loopback alone, and is reached through SSH.
#   RAY_AUTH_MODE=token ray get-auth-token --generate
#   ray up cluster.yaml
#   ray dashboard cluster.yaml
#   prestomap submit job.yaml --address http://127.0.0.1:8265 --follow
cluster_name: prestomap
max_workers: 108
idle_timeout_minutes: 3
provider:
  type: aws
  region: eu-west-1
  security_group:
    GroupName: prestomap
    IpPermissions:
      - {IpProtocol: tcp, FromPort: 22, ToPort: 22, IpRanges: [{CidrIp: 192.0.2.0/24}]}
auth:
  ssh_user: ubuntu
docker:
  image: example.org/prestomap:0.1.0
  container_name: prestomap
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env AWS_EC2_METADATA_DISABLED=false  # Take the instance profile's credentials.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: prestomap-head}
  cpu:
    max_workers: 100
    resources: {}
    node_config:
      InstanceType: m7a.4xlarge
      IamInstanceProfile: {Name: prestomap-worker}
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: prestomap-worker}
      InstanceMarketOptions: {MarketType: spot}
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
