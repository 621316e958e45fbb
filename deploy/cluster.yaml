# A cluster on AWS for Ray's launcher, in the region where Earth Search keeps Sentinel-2. First make these:
#
# 1. Instance profiles. prestomap-head has the policies aws/head.json and aws/worker.json, prestomap-worker the second.
# 2. A security group. One that Ray makes lets the whole world reach SSH.
#      aws ec2 create-security-group --group-name prestomap --description prestomap
#      aws ec2 authorize-security-group-ingress --group-id GROUP --protocol all --source-group GROUP
#      aws ec2 authorize-security-group-ingress --group-id GROUP --protocol tcp --port 22 --cidr YOUR_ADDRESS/32
# 3. The image, in your registry.
#
# Below, name the group, the image and its registry, and an AMI with Docker and NVIDIA's driver 580 or later:
#   aws ssm get-parameter --region us-west-2 \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
#
# The dashboard listens on the head's loopback alone, and is reached through SSH. `ray up` makes and ships the token.
#   ray up cluster.yaml
#   ray dashboard cluster.yaml
#   prestomap submit jobs/earth-search.yaml --address http://127.0.0.1:8265 --follow
cluster_name: prestomap
auth_mode: token
max_workers: 108
upscaling_speed: 100  # All the nodes that a job asks for start together.
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # A stopped node's disk is still paid for.
auth:
  ssh_user: ubuntu
initialization_commands:
  - aws ecr get-login-password --region us-west-2 | docker login --username AWS --password-stdin example.org
docker:
  image: example.org/prestomap:0.1.0
  container_name: prestomap
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env AWS_EC2_METADATA_DISABLED=false  # Take the instance profile's credentials.
    - --env AWS_DEFAULT_REGION=us-west-2
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &ami ami-00000000000000000
      IamInstanceProfile: {Name: prestomap-head}
      SecurityGroupIds: &group [sg-00000000000000000]
      BlockDeviceMappings: &disk  # For the AMI, the image, and 4 GB a core.
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  cpu:
    max_workers: 100
    resources: {}
    node_config: &worker
      InstanceType: m7a.4xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: prestomap-worker}
      SecurityGroupIds: *group
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
  gpu:  # It starts only for a job with `compute: {gpu: true}`.
    max_workers: 8
    resources: {}
    node_config:
      <<: *worker
      InstanceType: g6.2xlarge
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
