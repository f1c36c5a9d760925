# A CloudFormation template of what aws.yaml needs, and `ray up` does not make.
AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket, the database's volume and the roles of a Millpond cluster

Parameters:
  BucketName: {Type: String, Description: The name of a new bucket for uploads and run folders}
  Zone: {Type: "AWS::EC2::AvailabilityZone::Name", Description: The zone that aws.yaml names}

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: {Ref: BucketName}
      LifecycleConfiguration:
        Rules:  # the parts that a killed worker leaves are billed, and no listing shows them
          - {Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}

  Volume:
    Type: AWS::EC2::Volume
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      AvailabilityZone: {Ref: Zone}
      Size: 50
      VolumeType: gp3
      Encrypted: true
      Tags: [{Key: Name, Value: millpond-state}]

  UseTheBucket:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: {"Fn::GetAtt": [Bucket, Arn]}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {"Fn::Sub": "${Bucket.Arn}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: UseTheBucket}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: UseTheBucket}]
      Policies:
        - PolicyName: RunWorkers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances]
                Resource: "*"
              - Effect: Allow
                Action: [ec2:CreateTags]
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow  # only on this cluster's machines
                Action: [ec2:CreateTags, ec2:TerminateInstances, ec2:AttachVolume]
                Resource: "*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": millpond}}
              - Effect: Allow
                Action: [ec2:AttachVolume]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/${Volume}"}
              - Effect: Allow
                Action: [iam:PassRole]
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
              - Effect: Allow  # the first Spot instance of an account makes this role
                Action: [iam:CreateServiceLinkedRole]
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
              - Effect: Allow  # to look up the workers' image
                Action: [ssm:GetParameters]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*"}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: millpond-worker, Roles: [{Ref: WorkerRole}]}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: millpond-head, Roles: [{Ref: HeadRole}]}
