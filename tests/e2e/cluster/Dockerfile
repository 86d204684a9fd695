# Adds the test networks and the fake KFP launcher to the example image. The build context is tests/.
ARG BASE
FROM $BASE
COPY fixtures/networks.py fakes/kubeflow/kfp_launcher.py /opt/mine/
ENV SLOW_WHILE=s3://trainyard/brake
ENV OMP_NUM_THREADS=1
