# Adds a custom network and recipe to the trainyard image. Select them with the pipeline parameter recipe=/opt/mine/recipe.yaml
#   docker build --build-arg TRAINYARD=registry.example.com/team/trainyard:1 -t registry.example.com/team/mine:1 images/example
ARG TRAINYARD=registry.invalid/trainyard:set-your-image
FROM $TRAINYARD
COPY mine.py recipe.yaml /opt/mine/
ENV PYTHONPATH=/opt/mine
