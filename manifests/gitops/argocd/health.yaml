# A merge patch for the ConfigMap argocd-cm.
data:
  resource.customizations.health.devledger.io_DeviceInventory: |
    for _, condition in ipairs(obj.status and obj.status.conditions or {}) do
      if condition.type == "Ready" and condition.observedGeneration == obj.metadata.generation then
        if condition.status == "True" then
          return {status = "Healthy", message = condition.message}
        elseif condition.reason ~= "WaitingForAgent" then
          return {status = "Degraded", message = condition.message}
        end
      end
    end
    return {status = "Progressing", message = "Waiting for the node's agent"}
  resource.customizations.health.devledger.io_DeviceProfile: |
    local health = {True = "Healthy", False = "Degraded"}
    for _, condition in ipairs(obj.status and obj.status.conditions or {}) do
      if condition.type == "Ready" and condition.observedGeneration == obj.metadata.generation then
        return {status = health[condition.status] or "Progressing", message = condition.message}
      end
    end
    return {status = "Progressing", message = "Waiting for the operator"}
  resource.customizations.health.devledger.io_DeviceBinding: |
    local health = {Pending = "Progressing", Degraded = "Degraded"}
    return {status = health[obj.status.phase] or "Healthy", message = obj.status.message or obj.status.deviceIDs}
