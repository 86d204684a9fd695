# PIPELINE DEFINITION
# Name: train
# Description: Train a model, or resume the run in the output directory.
# Inputs:
#    cpu: float [Default: 2.0]
#    data: system.Dataset
#    data_location: str [Default: '']
#    fingerprint: str [Default: '']
#    gpus: int [Default: 0.0]
#    memory: str [Default: '8Gi']
#    overrides: str [Default: '']
#    recipe: str [Default: 'auto']
#    store: str [Default: '']
#    task_config: str [Default: '']
#    workers: str [Default: '1']
# Outputs:
#    metrics: system.Metrics
#    run: system.Model
components:
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      artifacts:
        data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: Output of prepare. KFP copies the entire dataset into this
            pod, which `data_location` avoids.
          isOptional: true
      parameters:
        cpu:
          defaultValue: 2.0
          description: 'Kubernetes: CPU cores per worker.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        data_location:
          defaultValue: ''
          description: 'Instead of `data`: the `location` output of prepare.'
          isOptional: true
          parameterType: STRING
        fingerprint:
          defaultValue: ''
          description: Any text. Change it when the content behind an input changes,
            to invalidate KFP's cache.
          isOptional: true
          parameterType: STRING
        gpus:
          defaultValue: 0.0
          description: GPUs per worker, with one process per GPU. With `on=local`,
            0 still uses a GPU if one is available.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: 8Gi
          description: 'Kubernetes: memory per worker, with a unit.'
          isOptional: true
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: Recipe keys and launch settings, such as `epochs=20 launch.queue=research`.
          isOptional: true
          parameterType: STRING
        recipe:
          defaultValue: auto
          description: A name from `trainyard recipes`, or a YAML file.
          isOptional: true
          parameterType: STRING
        store:
          defaultValue: ''
          description: 'Object store settings, if they differ from KFP''s: `store_endpoint=...
            store_secret=...`.'
          isOptional: true
          parameterType: STRING
        task_config:
          defaultValue: ''
          description: 'For the built-in pipelines: the task''s configuration as JSON.'
          isOptional: true
          parameterType: STRING
        workers:
          defaultValue: '1'
          description: 'Number of workers: `N`, or `MIN:MAX` to start with MIN and
            add workers as they become available.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        run:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(\n    run: Output[Model],\n    metrics: Output[Metrics],\n\
          \    data: Input[Dataset] = None,\n    data_location: str = \"\",\n    recipe:\
          \ str = \"auto\",\n    workers: str = \"1\",\n    gpus: int = 0,\n    cpu:\
          \ float = 2.0,\n    memory: str = \"8Gi\",\n    overrides: str = \"\",\n\
          \    store: str = \"\",\n    fingerprint: str = \"\",\n    task_config:\
          \ str = \"\",\n) -> None:\n    from trainyard.kubeflow import tasks\n\n\
          \    result = tasks.run_task(\"train\", locals(), data=data or data_location,\
          \ out=run)\n    metric_names = {\"steps\", \"seconds\", \"images_per_second\"\
          , \"loss\", \"validation_accuracy\", \"dropped_steps\"}\n    tasks.log_metrics(metrics,\
          \ **result.model_dump(include=metric_names))\n\n"
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: train
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: train
        run:
          artifactSelectors:
          - outputArtifactKey: run
            producerSubtask: train
    tasks:
      train:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-train
        inputs:
          artifacts:
            data:
              componentInputArtifact: data
          parameters:
            cpu:
              componentInputParameter: cpu
            data_location:
              componentInputParameter: data_location
            fingerprint:
              componentInputParameter: fingerprint
            gpus:
              componentInputParameter: gpus
            memory:
              componentInputParameter: memory
            overrides:
              componentInputParameter: overrides
            recipe:
              componentInputParameter: recipe
            store:
              componentInputParameter: store
            task_config:
              componentInputParameter: task_config
            workers:
              componentInputParameter: workers
        taskInfo:
          name: train
  inputDefinitions:
    artifacts:
      data:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: Output of prepare. KFP copies the entire dataset into this pod,
          which `data_location` avoids.
        isOptional: true
    parameters:
      cpu:
        defaultValue: 2.0
        description: 'Kubernetes: CPU cores per worker.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      data_location:
        defaultValue: ''
        description: 'Instead of `data`: the `location` output of prepare.'
        isOptional: true
        parameterType: STRING
      fingerprint:
        defaultValue: ''
        description: Any text. Change it when the content behind an input changes,
          to invalidate KFP's cache.
        isOptional: true
        parameterType: STRING
      gpus:
        defaultValue: 0.0
        description: GPUs per worker, with one process per GPU. With `on=local`, 0
          still uses a GPU if one is available.
        isOptional: true
        parameterType: NUMBER_INTEGER
      memory:
        defaultValue: 8Gi
        description: 'Kubernetes: memory per worker, with a unit.'
        isOptional: true
        parameterType: STRING
      overrides:
        defaultValue: ''
        description: Recipe keys and launch settings, such as `epochs=20 launch.queue=research`.
        isOptional: true
        parameterType: STRING
      recipe:
        defaultValue: auto
        description: A name from `trainyard recipes`, or a YAML file.
        isOptional: true
        parameterType: STRING
      store:
        defaultValue: ''
        description: 'Object store settings, if they differ from KFP''s: `store_endpoint=...
          store_secret=...`.'
        isOptional: true
        parameterType: STRING
      task_config:
        defaultValue: ''
        description: 'For the built-in pipelines: the task''s configuration as JSON.'
        isOptional: true
        parameterType: STRING
      workers:
        defaultValue: '1'
        description: 'Number of workers: `N`, or `MIN:MAX` to start with MIN and add
          workers as they become available.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
      run:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
