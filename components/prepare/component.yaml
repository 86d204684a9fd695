# PIPELINE DEFINITION
# Name: prepare
# Description: Read a dataset and hold out a validation split.
# Inputs:
#    dataset: str [Default: 'cifar10']
#    fingerprint: str [Default: '']
#    image_size: int [Default: 0.0]
#    overrides: str [Default: '']
#    source: str [Default: '']
#    store: str [Default: '']
#    task_config: str [Default: '']
# Outputs:
#    data: system.Dataset
#    location: str
components:
  comp-prepare:
    executorLabel: exec-prepare
    inputDefinitions:
      parameters:
        dataset:
          defaultValue: cifar10
          description: '`cifar10`, `cifar100`, `smallnorb`, `sample` (synthetic),
            or custom data as `folder`, `parquet` or `tfrecord`.'
          isOptional: true
          parameterType: STRING
        fingerprint:
          defaultValue: ''
          description: Any text. Change it when the content behind an input changes,
            to invalidate KFP's cache.
          isOptional: true
          parameterType: STRING
        image_size:
          defaultValue: 0.0
          description: 'Stored size in pixels, as `SIZE` or `HEIGHT,WIDTH`. Unset:
            the size of all images, or a square of up to 256.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        overrides:
          defaultValue: ''
          description: Any of the step's settings, as space-separated `key=value`
            pairs.
          isOptional: true
          parameterType: STRING
        source:
          defaultValue: ''
          description: Directory, archive, file or bucket to read. CIFAR also accepts
            mirror URLs, and tries the sources in order.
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
    outputDefinitions:
      artifacts:
        data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
      parameters:
        location:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-prepare:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef prepare(\n    data: Output[Dataset],\n    dataset: str = \"cifar10\"\
          ,\n    source: str = \"\",\n    image_size: int = 0,\n    overrides: str\
          \ = \"\",\n    store: str = \"\",\n    fingerprint: str = \"\",\n    task_config:\
          \ str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"location\", str)]):\n  \
          \  from trainyard.kubeflow import tasks\n\n    result = tasks.run_task(\"\
          prepare\", locals(), out=data)\n    data.metadata.update(dataset=result.name,\
          \ synthetic=result.synthetic, classes=len(result.classes), **result.splits)\n\
          \    return (data.uri,)\n\n"
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: prepare
root:
  dag:
    outputs:
      artifacts:
        data:
          artifactSelectors:
          - outputArtifactKey: data
            producerSubtask: prepare
      parameters:
        location:
          valueFromParameter:
            outputParameterKey: location
            producerSubtask: prepare
    tasks:
      prepare:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-prepare
        inputs:
          parameters:
            dataset:
              componentInputParameter: dataset
            fingerprint:
              componentInputParameter: fingerprint
            image_size:
              componentInputParameter: image_size
            overrides:
              componentInputParameter: overrides
            source:
              componentInputParameter: source
            store:
              componentInputParameter: store
            task_config:
              componentInputParameter: task_config
        taskInfo:
          name: prepare
  inputDefinitions:
    parameters:
      dataset:
        defaultValue: cifar10
        description: '`cifar10`, `cifar100`, `smallnorb`, `sample` (synthetic), or
          custom data as `folder`, `parquet` or `tfrecord`.'
        isOptional: true
        parameterType: STRING
      fingerprint:
        defaultValue: ''
        description: Any text. Change it when the content behind an input changes,
          to invalidate KFP's cache.
        isOptional: true
        parameterType: STRING
      image_size:
        defaultValue: 0.0
        description: 'Stored size in pixels, as `SIZE` or `HEIGHT,WIDTH`. Unset: the
          size of all images, or a square of up to 256.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      overrides:
        defaultValue: ''
        description: Any of the step's settings, as space-separated `key=value` pairs.
        isOptional: true
        parameterType: STRING
      source:
        defaultValue: ''
        description: Directory, archive, file or bucket to read. CIFAR also accepts
          mirror URLs, and tries the sources in order.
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
  outputDefinitions:
    artifacts:
      data:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
    parameters:
      location:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
