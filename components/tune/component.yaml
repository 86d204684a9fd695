# PIPELINE DEFINITION
# Name: tune
# Description: Search a recipe's hyperparameters on the validation split. The output links to the best trial's run.
# Inputs:
#    cpu: float [Default: 2.0]
#    data: system.Dataset
#    data_location: str [Default: '']
#    fingerprint: str [Default: '']
#    gpus: int [Default: 0.0]
#    memory: str [Default: '8Gi']
#    overrides: str [Default: '']
#    parallel: int [Default: 4.0]
#    recipe: str [Default: 'auto']
#    search: str [Default: '']
#    store: str [Default: '']
#    task_config: str [Default: '']
#    trials: int [Default: 0.0]
#    workers: str [Default: '1']
# Outputs:
#    metrics: system.Metrics
#    page: system.HTML
#    run: system.Model
components:
  comp-tune:
    executorLabel: exec-tune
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
        parallel:
          defaultValue: 4.0
          description: 'Kubernetes: number of trials that train concurrently, each
            as a separate job.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        recipe:
          defaultValue: auto
          description: A name from `trainyard recipes`, or a YAML file.
          isOptional: true
          parameterType: STRING
        search:
          defaultValue: ''
          description: 'Space-separated recipe keys to tune: `optimizer.lr=0.01..1
            label_smoothing=0,0.1`.'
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
        trials:
          defaultValue: 0.0
          description: 'Number of trials. Unset: one per combination of the values,
            up to 64; or 12 if `search` has a range.'
          isOptional: true
          parameterType: NUMBER_INTEGER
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
        page:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        run:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-tune:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - tune
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef tune(\n    run: Output[Model],\n    page: Output[HTML],\n   \
          \ metrics: Output[Metrics],\n    data: Input[Dataset] = None,\n    data_location:\
          \ str = \"\",\n    recipe: str = \"auto\",\n    search: str = \"\",\n  \
          \  trials: int = 0,\n    parallel: int = 4,\n    workers: str = \"1\",\n\
          \    gpus: int = 0,\n    cpu: float = 2.0,\n    memory: str = \"8Gi\",\n\
          \    overrides: str = \"\",\n    store: str = \"\",\n    fingerprint: str\
          \ = \"\",\n    task_config: str = \"\",\n) -> None:\n    from trainyard.kubeflow\
          \ import tasks\n\n    result = tasks.run_task(\"tune\", locals(), data=data\
          \ or data_location, out=run)\n    tasks.write_html_artifact(run, page)\n\
          \    best_accuracy = result.best_trial.runs[-1].score\n    tasks.log_metrics(metrics,\
          \ trials=len(result.trials), steps=result.steps, validation=best_accuracy)\n\
          \n"
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: tune
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: tune
        page:
          artifactSelectors:
          - outputArtifactKey: page
            producerSubtask: tune
        run:
          artifactSelectors:
          - outputArtifactKey: run
            producerSubtask: tune
    tasks:
      tune:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-tune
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
            parallel:
              componentInputParameter: parallel
            recipe:
              componentInputParameter: recipe
            search:
              componentInputParameter: search
            store:
              componentInputParameter: store
            task_config:
              componentInputParameter: task_config
            trials:
              componentInputParameter: trials
            workers:
              componentInputParameter: workers
        taskInfo:
          name: tune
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
      parallel:
        defaultValue: 4.0
        description: 'Kubernetes: number of trials that train concurrently, each as
          a separate job.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      recipe:
        defaultValue: auto
        description: A name from `trainyard recipes`, or a YAML file.
        isOptional: true
        parameterType: STRING
      search:
        defaultValue: ''
        description: 'Space-separated recipe keys to tune: `optimizer.lr=0.01..1 label_smoothing=0,0.1`.'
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
      trials:
        defaultValue: 0.0
        description: 'Number of trials. Unset: one per combination of the values,
          up to 64; or 12 if `search` has a range.'
        isOptional: true
        parameterType: NUMBER_INTEGER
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
      page:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
      run:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
