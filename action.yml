name: tsdehaze
description: Dehaze an archive of aerial or satellite imagery with tsdehaze batch
inputs:
  source:
    description: A directory, a glob, a list file, or an s3://, gs:// or az:// prefix
    required: true
  out:
    description: The output directory, tile store or prefix
    required: true
  shard:
    description: I/N, to process only part I of N
    default: ""
  arguments:
    description: More flags of tsdehaze batch, separated by whitespace; quote a value that has spaces
    default: ""
  report:
    description: The path of the JSON report
    default: tsdehaze-report.json
  extras:
    description: A comma-separated list of cloud, dask, gpu and vector
    default: cloud
outputs:
  report:
    description: The path of the JSON report, which is also written if the batch fails
    value: ${{ inputs.report }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.14"
        update-environment: false
    - name: Install tsdehaze
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/tsdehaze"
        cd "$GITHUB_ACTION_PATH" || exit
        PATH="$RUNNER_TEMP/tsdehaze/bin:$RUNNER_TEMP/tsdehaze/Scripts:$PATH"
        python -m pip install --quiet ".${EXTRAS:+[$EXTRAS]}"
    # Inputs are passed as variables, so that the shell never evaluates them.
    - name: Run tsdehaze batch
      shell: bash
      env:
        SOURCE: ${{ inputs.source }}
        OUT: ${{ inputs.out }}
        SHARD: ${{ inputs.shard }}
        ARGUMENTS: ${{ inputs.arguments }}
        REPORT: ${{ inputs.report }}
      run: |
        PATH="$RUNNER_TEMP/tsdehaze/bin:$RUNNER_TEMP/tsdehaze/Scripts:$PATH"
        # xargs splits at unquoted whitespace. --report keeps the list from being empty.
        printf '%s\n' "$ARGUMENTS" --report | xargs printf '%s\0' > "$RUNNER_TEMP/tsdehaze-arguments"
        words=()
        while IFS= read -r -d '' word; do words+=("$word"); done < "$RUNNER_TEMP/tsdehaze-arguments"
        tsdehaze batch "$SOURCE" --out "$OUT" ${SHARD:+--shard "$SHARD"} "${words[@]}" "$REPORT"
