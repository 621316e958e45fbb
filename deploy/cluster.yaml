# A cluster on AWS, for Ray's launcher. Set the image, instance profiles that may use the bucket, and a security group.
# Make that group first, and name it for every node type: one that Ray makes lets the whole world reach SSH.
#   aws ec2 create-security-group --group-name prestomap --description prestomap
#   aws ec2 authorize-security-group-ingress --group-id GROUP --protocol all --source-group GROUP
#   aws ec2 authorize-security-group-ingress --group-id GROUP --protocol tcp --port 22 --cidr YOUR_ADDRESS/32
# The dashboard listens on the head's loopback alone, and is reached through SSH.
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
      SecurityGroupIds: [sg-00000000000000000]
  cpu:
    max_workers: 100
    resources: {}
    node_config:
      InstanceType: m7a.4xlarge
      IamInstanceProfile: {Name: prestomap-worker}
      SecurityGroupIds: [sg-00000000000000000]
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: prestomap-worker}
      SecurityGroupIds: [sg-00000000000000000]
      InstanceMarketOptions: {MarketType: spot}
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
